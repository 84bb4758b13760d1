import pytest

from scorer.prompts.chat import sandbox
from scorer.prompts.chat.content_format import loops_over_content


def each(items, inner, target="m"):
    return f"{{% for {target} in {items} %}}{inner}{{% endfor %}}"


PARTS = each("m.content", "", "p")
MACRO = "{% macro show(x, y) %}" + each("y", "", "p") + "{% endmacro %}"
CASES = {
    "printed": (each("messages", "{{ m.content }}"), False),
    "attribute": (each("messages", PARTS), True),
    "item, filtered and sliced": (each("messages[1:]", each("m['content'][1:] | list", "", "p")), True),
    "alias of an alias": ("{% set a = messages[1:] %}{% set b = a | list %}" + each("b", PARTS), True),
    "namespace": ("{% set ns = namespace(all=messages) %}" + each("ns.all", PARTS), True),
    "namespace, assigned": ("{% set ns.all = messages %}" + each("ns.all", PARTS), True),
    "another list": (each("documents", PARTS), False),
    "one message by index": (each("messages[0].content", "", "p"), False),
    "named content": (each("content", "", "p"), True),
    "named content, in a macro": ("{% macro f(content) %}" + each("content", "") + "{% endmacro %}", False),
    "macro parameter": (MACRO + each("messages", "{{ show(1, m.content) }}"), True),
    "macro keyword": (MACRO + each("messages", "{{ show(y=m.content) }}"), True),
    "another macro parameter": (MACRO + each("messages", "{{ show(m.content, 1) }}"), False),
    "unpacked": (each("messages", each("m.content", "", "a, b")), False),
}


@pytest.mark.parametrize("case", CASES)
def test_detection(case):
    source, expected = CASES[case]
    assert loops_over_content(sandbox.parse(source)) is expected
