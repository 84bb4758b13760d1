"""Rendering with reuse must give the text of Jinja's own full render, or fail where that fails."""

import copy
import json
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bench.agents.downloads import Unavailable, fetched
from scorer.prompts.budget import Budget
from scorer.prompts.byte_cache import ByteCache
from scorer.prompts.chat import sandbox
from scorer.prompts.chat.template import ChatTemplate
from scorer.prompts.reuse import passes
from scorer.prompts.reuse.passes import render_counts
from scorer.request import Reason, Unscorable
from tests.scorer.prompts.small_models import body, load
from tests.tools import missing

SEED = os.environ.get("PREFIXROUTE_TEST_SEED", "0")
REAL = (
    *("qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "glm4moe", "glm5_3", "gemma4", "gemma4_v10"),
    *("gptoss", "deepseekv4_1_flash", "mistral_large_4", "nemotron_3_nano", "lfm2_2_5"),
)
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>", "strftime_now": lambda pattern: "today"}
# Python calls several of these equal, but they print differently.
VALUES = [1, 1.0, True, 0.0, -0.0, "1", None, {"a": 1, "b": 2}, {"b": 2, "a": 1}, [1], 10**30, "\ud800"]
TEXTS = ["", "a", " b\n", "潮", "<think>why</think>so", "<tool_response>x</tool_response>"]


def each(inner, before="", after=""):
    return f"{before}{{% for m in messages %}}{inner};{{% endfor %}}{after}"


COUNTER = "{% set ns = namespace(n=0, last=none) %}"
REUSABLE = [
    each("{{ m }}{{ loop.index }}{{ loop.index0 }}{{ loop.first }}{{ loop.last }}"),
    each("{{ loop.previtem }}{{ loop.nextitem }}"),
    each("{{ messages[loop.index0 + 11] }}{{ messages[0] }}{{ messages[loop.index0 // 2] }}"),
    each("{% if m.content == '潮' and loop.index > 20 %}{{ messages[-1] }}{{ loop.revindex }}{% endif %}"),
    each("{% set ns.n = ns.n + m.content | length %}{{ ns.last }}{% set ns.last = m %}", COUNTER, "{{ ns }}"),
    each("{% set ns.last = m.role %}", COUNTER) + each("{{ ns.last }}{{ m.content }}"),
    each("{% if m.role == 'tool' %}{% continue %}{% elif loop.index > 21 %}{% break %}{% endif %}{{ m }}"),
    each("{{ x }}{% if m.role == 'user' %}{% set x = m.content %}{% endif %}{{ x }}", "{% set x = flag %}"),
    each("{{ flag }}", after="{% set flag = 1 %}"),
    each("{% for c in m.tool_calls or [loop.index] %}{{ c }}{{ loop.index }}{% endfor %}{{ loop.index }}"),
    each("{% for j in range(loop.index, messages | length) %}{{ messages[j] }}{% break %}{% endfor %}"),
    each(
        "{% set s = namespace(done=false) %}{% for j in range(loop.index, messages | length) %}"
        "{% if not s.done %}{{ j }}{% set s.done = messages[j].role != 'tool' %}{% endif %}{% endfor %}"
    ),
    each(
        "{{ f(loop.index) }}",
        COUNTER + "{% macro g(i) %}{{ messages[i] }}{{ tools }}{% set ns.n = ns.n + 1 %}{% endmacro %}"
        "{% macro f(i, x=flag) %}{{ g(i) }}{{ x }}{% endmacro %}",
        "{{ ns.n }}{{ f(0) }}",
    ),
    each("{% call f() %}{{ loop.index }}{% endcall %}", "{% macro f() %}[{{ caller() }}]{% endmacro %}"),
    each("{% set messages = [m, 1] %}{{ messages[1] }}{{ messages | length }}{{ m }}"),
    each("{{ m }}", "{% if flag %}{% set messages = messages[1:] %}{% endif %}"),
    "{% for m in messages[1:] %}{{ loop.index }}{{ m }}{% endfor %}",
]
WHOLE_LIST = [
    each("{{ loop.length }}{{ loop.revindex0 }}"),
    each("{{ messages | length }}"),
    each("{{ messages[-2].role }}"),
    each("{{ messages[loop.index:] | map(attribute='role') | list }}"),
    each("{{ other[loop.index] }}", "{% set other = messages %}"),
    each("{{ ns.all[loop.index] }}", "{% set ns = namespace(all=messages) %}"),
    each("{% for j in range(loop.index, messages | length) %}{{ loop.length }}{% break %}{% endfor %}"),
    each("{% set a.n = a.n + 1 %}{{ b.n }}", "{% set a = namespace(n=0) %}{% set b = a %}", "{{ a.n }}"),
    each("{% set ns.last = m.absent %}", COUNTER, "{{ ns.last is defined }}"),
]
UNSUPPORTED = [
    each("{{ loop.cycle(1, 2, 3) }}{{ loop.changed(m.role) }}"),
    each("{% for x in [] %}{% else %}{{ loop.index }}{% endfor %}"),
    each("{{ comma() }}", "{% set comma = joiner() %}", "{{ comma() }}"),
    each("{{ turn.next() }}", "{% set turn = cycler(1, 2, 3) %}"),
    each("{{ strftime_now('%d') }}"),
    each("{{ g() }}", "{% macro f() %}{{ flag }}{% endmacro %}{% set g = f %}"),
    each("{{ m is sameas messages[9] }}"),
    each("{% set a = n[0] %}{% set a.n = a.n + 1 %}{{ a.n }}", "{% set n = [namespace(n=0)] %}"),
    each("{{ m }}{{ messages | first }}", "{% set messages = messages | select %}"),
    "{% for m in messages if m.role != 'tool' %}{{ loop.index }}{{ loop.last }}{% endfor %}",
    "{% for m in messages %}{% else %}none{% endfor %}",
    COUNTER + "{% for m in messages %}{% set ns.n = 1 %}{% endfor %}" + each("{{ loop.cycle(1, 2) }}"),
    "{% set all %}" + each("{{ m }}") + "{% endset %}{{ all | upper }}",
    "{% if flag %}{% macro f() %}a{% endmacro %}{% else %}{% macro f() %}b{% endmacro %}{% endif %}"
    + each("{{ f() }}"),
]


@pytest.fixture(autouse=True)
def cache(monkeypatch):
    monkeypatch.setattr(passes, "CACHE", fresh := ByteCache())
    return fresh


def real_source(name):
    try:
        return (fetched("templates") / f"{name}.jinja").read_text("utf-8")
    except Unavailable as error:
        missing(str(error))


def reference(source):
    """Jinja's own sandbox, with what `transformers` adds to it."""

    def fail(message):
        raise ValueError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, sandbox._GenerationTag]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    return jinja.from_string(source, {"raise_exception": fail})


class Agent:
    """Grows a run, and now and then edits it, goes back to an earlier state, or changes its tools."""

    def __init__(self, seed, most_calls=3):
        self.rng = random.Random(f"{SEED} {seed}")
        self.most_calls = most_calls
        self.variables = {"tools": [self.tool(at) for at in range(12)], "add_generation_prompt": True}
        self.messages = [self.message("system"), self.message("user")]
        self.earlier = []
        for _ in range(4):
            self.add_turn()

    def message(self, role):
        return {"role": role, "content": self.rng.choice(TEXTS)}

    def tool(self, at):
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "An x"}}}
        function = {"name": f"f{at}", "description": self.rng.choice(TEXTS), "parameters": schema}
        return {"type": "function", "function": function}

    def add_turn(self):
        rng = self.rng
        ids = [f"{rng.getrandbits(36):09x}" for _ in range(rng.randint(1, self.most_calls))]
        functions = ({"name": "f1", "arguments": {"x": rng.choice(VALUES)}} for _ in ids)
        calls = [{"id": each, "type": "function", "function": next(functions)} for each in ids]
        reasoning = dict.fromkeys(("reasoning", "reasoning_content"), "hm") if rng.random() < 0.5 else {}
        self.messages.append({"role": "assistant", "content": "", "tool_calls": calls} | reasoning)
        self.messages += [self.message("tool") | {"tool_call_id": each} for each in rng.sample(ids, len(ids))]

    def change(self):
        rng = self.rng
        self.earlier.append(copy.deepcopy((self.messages, self.variables)))
        message = rng.choice(self.messages)
        match rng.randrange(14):
            case 0:
                self.messages += [self.message("assistant"), self.message("user")]
            case 1:
                message["content"] = rng.choice(TEXTS)
            case 2 | 3:
                for call in message.get("tool_calls", ()):
                    call["function"]["arguments"]["x"] = rng.choice(VALUES)
            case 4:
                self.messages, self.variables = copy.deepcopy(rng.choice(self.earlier))
            case 5:
                del self.messages[rng.randint(10, len(self.messages)) :]
            case 6:
                at = rng.randrange(13)
                self.variables["tools"][at : at + 1] = [self.tool(at)] * rng.randint(0, 2)
            case 7:
                self.variables[rng.choice(["flag", "enable_thinking"])] = rng.choice([False, True, 1])
            case _:
                self.add_turn()


def compare(source, name, changes, most_calls=3):
    """Returns how often each outcome came up. A refusal by the template counts as `refused`."""
    ours, plain = ChatTemplate(source, "string", name), reference(source)
    agent, refused, before = Agent(name, most_calls), 0, Counter(render_counts(name))
    for _ in range(changes):
        variables, expected, found = VARIABLES | agent.variables, None, None
        with suppress(Exception):
            expected = plain.render(variables, messages=agent.messages)
        with suppress(Unscorable):
            found = ours.render(agent.messages, variables, False, Budget())
        assert found == expected
        refused += found is None
        agent.change()
    return Counter(render_counts(name)) - before + Counter(refused=refused)


@pytest.mark.parametrize("name", REAL)
def test_real_templates_give_the_text_of_a_full_render(name):
    counts = compare(real_source(name), name, 20, most_calls=1 if name == "llama3_1" else 3)
    assert counts["refused"] < 10
    assert counts["reused"] > 0 and not counts["unsupported"]


@pytest.mark.parametrize("source", REUSABLE)
def test_loops_that_look_back_or_ahead_are_reused_exactly(source):
    counts = compare(source, source, 50)
    assert counts["reused"] > 5 and not counts["refused"]


@pytest.mark.parametrize("source", WHOLE_LIST)
def test_loops_that_see_the_whole_list_stay_exact(source):
    assert not compare(source, source, 40)["refused"]


@pytest.mark.parametrize("source", UNSUPPORTED)
def test_loops_with_hidden_inputs_are_rendered_in_full_and_counted(source):
    counts = compare(source, source, 15)
    assert set(counts) == {"unsupported"}


@pytest.mark.parametrize(
    "loop",
    [
        "{% if not s.done %}{{ j }}{% set s.done = j == 2 %}{% endif %}",
        "{% if s.done %}{% elif j == 2 %}{% set s.done = true %}{% else %}{{ j }}{% endif %}",
        "{% if not s.done %}{% set s.done = true %}{% elif j == 3 %}{{ j }}{% endif %}",
        "{% if s.done %}{{ j }}{% else %}{% set s.done = true %}{% endif %}",
        "{% if loop.last %}{{ j }}{% endif %}",
        "{% if j.real %}{{ j }}{% endif %}",
        "{% if s.done %}{{ j }}{% endif %}{% else %}empty",
    ],
)
def test_a_scan_ends_early_only_where_nothing_would_follow(loop):
    source = f"{{% set s = namespace(done=false) %}}{{% for j in range(5) %}}{loop}{{% endfor %}}"
    assert sandbox.render(sandbox.compile_template(source), {}, Budget()) == reference(source).render()


def steps_of(template, agent, salt=None):
    polls = []
    budget = Budget(lambda: not polls.append(None))
    template.render(agent.messages, VARIABLES | agent.variables, False, budget, salt)
    return len(polls)


def long_run(turns):
    agent = Agent("long", most_calls=1)
    for _ in range(turns):
        agent.add_turn()
    return agent


@pytest.mark.parametrize("name", ["glm5_3", "gemma4", "gemma4_v10"])
def test_a_first_render_takes_linear_work_and_the_next_turn_a_fraction(name):
    source = real_source(name)
    half = steps_of(ChatTemplate(source, "string", name), long_run(50))
    template, agent = ChatTemplate(source, "string", name), long_run(100)
    first = steps_of(template, agent)
    agent.add_turn()
    assert first < 2.1 * half
    assert steps_of(template, agent) < first / 4


def test_salts_and_templates_share_nothing():
    source, agent = REUSABLE[0], long_run(20)
    template = ChatTemplate(source, "string", "m")
    first = steps_of(template, agent, "a")
    assert steps_of(template, agent, "a") == 0
    assert steps_of(template, agent, "b") == steps_of(template, agent) == first
    assert steps_of(ChatTemplate(source, "string", "m"), agent, "a") == first


def test_a_model_passes_the_salt_on(folder):
    model, messages = load(folder), [{"role": "user", "content": str(at)} for at in range(24)]
    before = Counter(render_counts(model.name))
    for salt in ("a", "a", "b"):
        model.read(body(messages=messages, cache_salt=salt))
    assert Counter(render_counts(model.name)) - before == {"rendered": 2, "reused": 1}


def test_long_messages_in_a_short_template_are_not_worth_keeping(cache):
    template = ChatTemplate(REUSABLE[0], "string", "m")
    template.render([{"role": "user", "content": "a" * 10_000}] * 30, {}, False, Budget())
    assert cache.bytes == 0
    template.render([{"role": "user", "content": "a"}] * 30, {}, False, Budget())
    assert cache.bytes > 0


def test_a_render_that_is_stopped_leaves_only_whole_stretches():
    source, agent = REUSABLE[4], long_run(20)
    template = ChatTemplate(source, "string", "m")
    with pytest.raises(Unscorable) as raised:
        template.render(agent.messages, {}, False, Budget(steps=21))
    assert raised.value.reason is Reason.TOO_LARGE
    expected = reference(source).render(messages=agent.messages)
    assert template.render(agent.messages, {}, False, Budget()) == expected


def test_threads_share_a_cache_that_stays_within_its_bound(monkeypatch):
    monkeypatch.setattr(passes, "CACHE", cache := ByteCache(40_000))
    source = REUSABLE[4]
    template, plain = ChatTemplate(source, "string", "m"), reference(source)

    def drive(seed):
        agent = Agent(seed % 2)
        for _ in range(30):
            found = template.render(agent.messages, dict(agent.variables), False, Budget())
            assert found == plain.render(messages=agent.messages)
            agent.change()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(drive, range(4)))
    assert 20_000 < cache.bytes <= 40_000
