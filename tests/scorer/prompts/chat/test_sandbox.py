import json
import random

import pytest
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from scorer.prompts.budget import Budget
from scorer.prompts.chat import sandbox
from scorer.request import Reason, Unscorable

VARIABLES = {
    "m": {"role": "user", "items": 1, "get": 2, "first": 3, "_x": 4},
    "text": " a b ",
    "list": [3, 1, 2],
}


def render(source, budget=None, **variables):
    return sandbox.render(sandbox.compile_template(source), VARIABLES | variables, budget or Budget())


@pytest.mark.parametrize(
    "source",
    [
        "{{ m.role }} {{ m['role'] }} {{ m.absent is defined }} {{ m['absent'] is defined }} {{ m._x }}",
        "{{ m['items'] }} {{ m.items() | list }} {{ m.get('get') }} {{ m['keys']() | list }}",
        "{{ absent is defined }}",
        "{{ text.role is defined }} {{ text.get is defined }} {{ m.strip is defined }}",
        "{{ text.split(' ', maxsplit=1) }} {{ text.strip() }} {{ '-'.join(list | map('string')) }}",
        "{% set loop = m %}{{ loop.first }}",
        "{% for x in list if x > 1 %}{{ loop.index }}/{{ loop.length }} {{ loop.previtem }}{% endfor %}",
        "{% for x in [] %}a{% else %}b{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% for x in list %}{% set m = {'role': x} %}{{ m.role }}{{ text.strip() }}{% endfor %}{{ m.role }}",
        "{% macro f(m, y=text + 'c') %}{{ m.role }}{{ y }}{{ none }}{{ absent }}{% endmacro %}{{ f(m) }}",
        "{% macro f() %}[{{ caller(1) }}]{% endmacro %}{% call(x) f() %}{{ x + 1 }}{% endcall %}",
        "{{ list[0] }} {{ list[-1] }} {{ list[3] is defined }} {{ list[true] }} {{ list.get is defined }}",
        "{{ m[text] is defined }} {{ m['it' + 'ems'] }} {{ list.index(1) }} {{ text.mro is defined }}",
        "{% macro f(a, b=2) %}{{ a }}{{ b }}{% endmacro %}{{ f(1) }}{{ f(1, 3) }}{{ f(b=4, a=5) }}{{ f() }}",
        "{% macro f(a) %}{{ a }}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1) }}{{ f(1, 2, c=3) }}",
        "{% macro f(a) %}<{{ a }}{% endmacro %}{% autoescape true %}{{ f(1) }}{% endautoescape %}",
        "{% for x in range(1, 3) %}{% set ns = namespace(m, a=none) %}{{ ns }}{{ ns.a }}{% endfor %}",
        "{% for a, b in m | items %}{{ loop.first }}{{ loop.index }}{{ a }}{% else %}{{ loop }}{% endfor %}",
        "{% for a in list %}{% for b in range(loop.index) %}{{ loop.index0 }}{% endfor %}{% endfor %}",
        "{% for a in list %}{% for b in list if loop.first %}{{ loop.index }}{% endfor %}{% endfor %}",
        "{% for a in list %}{% for b in list %}{{ loop.last }}{% endfor %}{{ loop.index }}{% endfor %}",
        "{% for a in list %}{% macro f() %}{{ loop.index }}{% endmacro %}{{ f() }}{% endfor %}",
        "{% for a in absent %}{{ loop.index }}{% endfor %}{{ (text | safe) + '<' + '&' + text + 'a' + '' }}",
        "{% filter upper | replace('A', 'x') %}{{ text }}{% endfilter %}",
        "{% set x | trim %} a {% endset %}{{ x }}",
        "{% set ns = namespace(a=1, b=[]) %}{% set ns.b = ns.b + [ns.a] %}{{ ns.b }}{{ ns.c is defined }}",
        "{{ 7 % 4 }} {{ 2 ** 10 }} {{ 'ab' * 2 }} {{ 2 * [1] }} {{ '%s!' % text }} {{ '%3d' | format(1) }}",
        "{{ list | batch(2, 0) | list }} {{ text | center(9) }} {{ [m] | join(',', attribute='role') }}",
        "{{ (text | safe) + '<' }} {{ 'a\nb' | indent(width=2, first=true) }} {{ list | slice(2) | list }}",
    ],
)
def test_renders_as_jinjas_own_sandbox_does(source):
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    assert render(source) == plain.from_string(source).render(VARIABLES)


@pytest.mark.parametrize(
    "source",
    [
        "{{ m.__class__.__name__ }}",
        "{{ m['__class__'].__name__ }}",
        "{{ m.pop('role') }}",
        "{{ list.append(1) }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{% for x in list %}{{ loop._iterable.x }}{% endfor %}",
        "{{ '{0.__class__.__name__}'.format(m) }}",
        "{% set ns = namespace(f='{0.__class__.__name__}') %}{{ ns.f.format(m) }}",
    ],
)
def test_internals_stay_out_of_reach(source):
    with pytest.raises(SecurityError):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) if false %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ (range(99999) | list) | tojson(indent=1, sort_keys=true) }}",
    ],
)
def test_slow_templates_stop_when_told_and_stop_by_themselves(source):
    answers = iter([True] * 10)
    with pytest.raises(Unscorable) as raised:
        render(source, Budget(lambda: next(answers, False)))
    assert raised.value.reason is Reason.DEADLINE
    with pytest.raises(Unscorable) as raised:
        render(source, Budget(steps=1000))
    assert raised.value.reason is Reason.TOO_LARGE


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10 ** 10 }}",
        "{{ [big] * 10000 }}",
        "{{ 10 ** (10 ** 10) }}",
        "{{ 'a' | center(10 ** 10) }}",
        "{{ 'a'.ljust(10 ** 10) }}",
        "{{ '%9999999999s' % 'a' }}",
        "{{ big | replace('a', big) }}",
        "{{ big.replace('a', big) }}",
        "{{ big.join(big) }}",
        "{{ big | join(big) }}",
        "{{ [1] | tojson(indent=10 ** 10) }}",
        "{% for x in range(99999) %}{{ big }}{% endfor %}",
        "{% set all %}{% for x in range(99999) %}{{ big }}{% endfor %}{% endset %}",
        "{% set ns = namespace(x='a') %}{% for x in range(99) %}{% set ns.x = ns.x ~ ns.x %}{% endfor %}",
        "{% macro f(x) %}{{ f(x + x) }}{% endmacro %}{{ f('a') }}",
    ],
)
def test_huge_values_are_refused_before_they_are_built(source):
    with pytest.raises(Unscorable) as raised:
        render(source, big="a" * 1_000_000)
    assert raised.value.reason is Reason.TOO_LARGE


def test_indenting_deep_json_is_refused():
    value = [0] * 500_000
    for _ in range(100):
        value = [value]
    with pytest.raises(Unscorable) as raised:
        render("{{ value | tojson(indent=4) }}", value=value)
    assert raised.value.reason is Reason.TOO_LARGE


def test_tojson_is_pythons_json():
    rng = random.Random(0)
    leaves = [
        None,
        True,
        1.0,
        1e22,
        1e-7,
        -0.0,
        10**30,
        float("nan"),
        "",
        '<é>"\n\\\x7f\u2028',
        "a, b: {",
        "\ud800",
    ]

    def value(depth):
        children = [value(depth - 1) for _ in range(rng.randint(0, 3))] if depth else []
        return rng.choice([rng.choice(leaves), children, dict(zip("zé\n", children, strict=False))])

    template = sandbox.compile_template("{{ value | tojson(**options) }}")
    for _ in range(1000):
        options = {"indent": rng.choice([None, 0, 2, 4, "\t"])}
        options |= rng.choice(
            [{}, {}, {"sort_keys": True}, {"ensure_ascii": True}, {"separators": (",", ":")}]
        )
        variables = {"value": value(3), "options": options}
        expected = json.dumps(variables["value"], **{"ensure_ascii": False} | options)
        assert sandbox.render(template, variables, Budget()) == expected
