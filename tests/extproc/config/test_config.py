import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.config.file import api_keys, load_config
from extproc.config.schema import (
    Config,
    DiscoveryConfig,
    EndpointConfig,
    EndpointTlsConfig,
    KubernetesConfig,
    LeaseConfig,
    ModelConfig,
    QueueConfig,
    RewriteConfig,
    TargetConfig,
    TlsConfig,
)
from extproc.errors import ConfigError
from tests.tools import ROOT

SECTIONS = (
    RewriteConfig,
    TargetConfig,
    QueueConfig,
    Config,
    ModelConfig,
    EndpointConfig,
    DiscoveryConfig,
    KubernetesConfig,
    LeaseConfig,
    TlsConfig,
    EndpointTlsConfig,
)
PLAIN = """\
models:
  - name: smol
endpoints:
  - address: 127.0.0.1:8000
    events: tcp://127.0.0.1:5557
max_waiting: 12
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "c.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("127.0.0.1:8000", "http://127.0.0.1:8000/"),
        PLAIN.replace("127.0.0.1:8000", "HTTP://127.0.0.1:8000/v1/"),
        PLAIN.replace("tcp://127.0.0.1:5557", "127.0.0.1:5557"),
        PLAIN.replace(" 12\n", ' "12"\n'),
        PLAIN.replace(" 12\n", " 012\n"),
        PLAIN.replace("- name: smol", "- smol"),
        f"---\n{PLAIN}tls:\n#  cert: a.pem\n",
    ],
)
def test_files_as_people_write_them(load, content):
    assert load(content) == load(PLAIN)


@pytest.mark.parametrize("written", ['"[0:0::1]:8000"', "[::1]:8000", "http://[::1]:8000/"])
def test_ipv6(load, written):
    assert load(PLAIN.replace("127.0.0.1:8000", written)).endpoints[0].address == "[::1]:8000"


def test_numbers_keep_their_spelling_where_they_are_text(load):
    config = load(PLAIN.replace("name: smol", "name: 1.10\n    revision: 0123e45"))
    assert (config.models[0].name, config.models[0].revision) == ("1.10", "0123e45")


def test_template_variables_keep_their_yaml_types(load):
    config = load(PLAIN.replace("smol", "smol\n    default_chat_template_kwargs: {a: 0.50, b: false, c: 3}"))
    assert config.models[0].default_chat_template_kwargs == {"a": 0.5, "b": False, "c": 3}


def test_a_relative_path_is_beside_the_file(load, tmp_path):
    (tmp_path / "t.jinja").write_text("x")
    config = load(PLAIN.replace("smol", "smol\n    chat_template: t.jinja"))
    assert config.models[0].chat_template == str(tmp_path / "t.jinja")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            PLAIN.replace("events", "evnts"),
            "c.yaml:5: endpoints[0].evnts: is not a setting; did you mean 'events'?",
        ),
        (PLAIN.replace("models", "modles"), "c.yaml:1: modles: is not a setting; did you mean 'models'?"),
        (PLAIN + "tls: {crt: a}\n", "did you mean 'cert'?"),
        (PLAIN + "max_waiting: 3\n", "c.yaml:7: max_waiting repeats line 6"),
        (PLAIN.replace(":8000", ""), "c.yaml:4: endpoints[0].address: '127.0.0.1' is not host:port"),
        (PLAIN.replace(":8000", ":80000"), "port outside"),
        (PLAIN.replace("127.0.0.1:8000", "https://a:1"), "set endpoint_tls"),
        (PLAIN.replace("127.0.0.1:8000", "::1:8000"), "brackets"),
        (PLAIN.replace("max_w", "  - address: http://127.0.0.1:8000\nmax_w"), "appears twice"),
        (PLAIN.replace("max_w", "  - {address: a:1, events: 127.0.0.1:5557}\nmax_w"), "appears twice"),
        (PLAIN.replace("  - name", "\t- name"), "use spaces"),
        (
            PLAIN + "audit_share: 5\n",
            "c.yaml:7: audit_share: input should be less than or equal to 1, found '5'",
        ),
        (PLAIN + "admin: 0.0.0.0:9091\n", "set admin_token"),
        (PLAIN + "metrics: 127.0.0.1:9002\n", "share an address"),
        ("models: [smol]\n", "add endpoints or discovery"),
        ("", "holds no settings"),
        (
            PLAIN + "rewrites: [{model: a, to: [{model: b, weight: 0}]}]",
            "c.yaml:7: rewrites[0]: has only weights of 0",
        ),
        (PLAIN + "rewrites: [{model: a, to: [{model: b, weight: 9}, c]}]", "give each one, or none"),
        (PLAIN + "rewrites: [{model: a, to: [{model: b, wieght: 9}]}]", "did you mean 'weight'?"),
        (PLAIN + "rewrites: [{model: a, to: [b, b]}]", "'b' appears twice"),
        (PLAIN + "rewrites: [{model: a, to: b}, {model: a, to: c}]", "'a' appears twice"),
        (PLAIN + "rewrites: [{model: a, to: b}, {model: b, to: c}]", "rewritten only once"),
    ],
)
def test_a_fault_is_named_with_its_place(load, content, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(content)


def test_secrets_come_from_the_environment_and_never_show(load, monkeypatch):
    monkeypatch.setenv("PREFIXROUTE_API_KEY", "hush\n")
    assert api_keys(load(PLAIN)) == ["hush"]
    assert "hush" not in repr(load(PLAIN))


@pytest.mark.parametrize(
    "line",
    [
        'admin_token: "hush\\nhush"',
        "api_key: [new, hushé]",
        "api_key: *hush",
        "api_key: !hush",
        "api_key: [hush: x]",
        "api_key: {hush}",
        "api_key: [hush",
    ],
)
def test_no_error_quotes_a_secret(load, line):
    with pytest.raises(ConfigError) as raised:
        load(f"{PLAIN}{line}\n")
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    "content",
    [b"new\nold", b"# Since May\r\n\r\n new \r\nold\r\n", *map("new\nold\n".encode, ("utf-8-sig", "utf-16"))],
)
def test_the_key_file_comes_before_the_other_keys(load, tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    assert api_keys(load(f"{PLAIN}api_key: [a, 007]\napi_key_file: keys\n")) == ["new", "old", "a", "007"]


@pytest.mark.parametrize("content", [b"", b"\n", "hushé".encode(), b"hush\xff", b"hush\n" * 9, None])
def test_a_bad_key_file_is_named_and_not_quoted(load, tmp_path, content):
    if content is not None:
        (tmp_path / "keys").write_bytes(content)
    with pytest.raises(ConfigError, match="/keys:") as raised:
        api_keys(load(f"{PLAIN}api_key_file: keys\n"))
    assert "hush" not in str(raised.value)


keys = st.sampled_from(sorted({key for section in SECTIONS for key in section.model_fields}))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.just("a:1"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys | st.integers(), inner, max_size=3),
    max_leaves=6,
)
shapes = st.dictionaries(keys, values, max_size=3).map(
    lambda more: yaml.safe_dump(yaml.safe_load(PLAIN) | more)
)
edits = st.builds(
    lambda at, text: PLAIN[:at] + text + PLAIN[at:],
    st.integers(0, len(PLAIN)),
    st.text(max_size=3)
    | st.sampled_from(["&a [*a]", "!!binary ", "!!int ", "<<: ", "? ", "!x ", "{", "\0", "=", "~x"]),
)


@settings(max_examples=600)
@given((shapes | edits).map(str.encode) | st.binary(max_size=30))
def test_any_file_gives_a_config_or_a_message(data):
    try:
        assert isinstance(load_config(ROOT / "c.yaml", data=data), Config)
    except ConfigError as error:
        assert "c.yaml" in str(error)


def test_the_reference_lists_every_key_and_no_other():
    model_settings = (ROOT / "docs" / "tokenization.md").read_text().split("\n## ")[1]
    reference = (ROOT / "docs" / "configuration.md").read_text() + model_settings
    listed = set(re.findall(r"^\| `([a-z_]+)` \|", reference, re.MULTILINE))
    assert listed == {key for section in SECTIONS for key in section.model_fields}
