"""No file ends a running router, and none gives a traceback at start-up."""

import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from extproc.cli import main
from fleetsim.stack import free_port
from tests.stack import Stack
from tests.waiting import eventually

ALIAS_BOMB = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))


@pytest.fixture(scope="module")
def stack():
    with Stack() as stack:
        os.mkfifo(stack.folder / "pipe")
        with (stack.folder / "huge").open("wb") as file:
            file.truncate(1 << 30)
        shutil.copytree(stack.tokenizer, stack.folder / "broken")
        (stack.folder / "broken/tokenizer.json").write_text("[" * 100_000)
        yield stack


@pytest.fixture(scope="module")
def router(stack):
    return stack.start_router(stack.start_fakes(1), record="trace.jsonl")


def model(**settings):
    return {"models": [{"name": "other", "tokenizer": "tiny", **settings}]}


def colliding(router):
    [endpoint] = router.settings["endpoints"]
    return {"endpoints": [endpoint | {"events": f"tcp://{endpoint['address']}"}]}


def content(router, change):
    return change if isinstance(change, str) else yaml.safe_dump(router.settings | change)


BROKEN = [
    ({"record": "~a\0b"}, r"record holds '\x00'"),
    ({"record": "~\ud800"}, r"record holds '\ud800'"),
    (model(tokenizer="~nouser/x"), "~nouser/x is not a folder"),
    (model(tokenizer="broken"), "tokenizer"),
    (model(chat_template="pipe"), "Not a regular file"),
    (model(chat_template="/dev/zero"), "Not a regular file"),
    (model(chat_template="huge"), "Larger than 4 MiB"),
    (ALIAS_BOMB, "too large or too deep"),
    ("models: &a [*a]", "too large or too deep"),
    (f"a: &a {'x' * 10_000}\ntenants: [{'*a,' * 500}]", "too large or too deep"),
    ("[" * 600, "too large or too deep"),
]
BROKEN_AT_START = [
    ({"record": "pipe"}, "name a regular file"),
    ({"record": "tiny"}, "Is a directory"),
    ({"record": "~nouser/x"}, "its folder is missing"),
    ({"record": "x" * 300}, "File name too long"),
    ({"tls": {"cert": "pipe", "key": "pipe"}}, "Not a regular file"),
    ({"endpoint_tls": {"ca": "/dev/zero"}}, "Not a regular file"),
]


def is_refused(router, change_the_file):
    failures = router.metric("config_reloads_total", result="failed")
    change_the_file()
    eventually(lambda: router.metric("config_reloads_total", result="failed") > failures)
    return list(router.status()) == [each["address"] for each in router.settings["endpoints"]]


@pytest.mark.parametrize(("change", "words"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_reload_is_logged_and_counted(router, change, words):
    logged = len(router.log())
    assert is_refused(router, lambda: router.config_path.write_text(content(router, change)))
    assert words in router.log()[logged:]


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path)])
def test_the_config_may_stop_being_a_file(router, make):
    path, reloads = router.config_path, router.metric("config_reloads_total", result="ok")
    path.unlink()
    assert is_refused(router, lambda: make(path))
    path.rmdir() if path.is_dir() else path.unlink()
    router.write_config()
    eventually(lambda: router.metric("config_reloads_total", result="ok") > reloads)


@pytest.mark.parametrize(
    ("change", "words"), BROKEN + BROKEN_AT_START, ids=range(len(BROKEN + BROKEN_AT_START))
)
def test_check_config_names_the_cause(stack, router, change, words):
    (path := stack.folder / "checked.yaml").write_text(content(router, change))
    result = CliRunner().invoke(main, ["check-config", "--config", str(path)])
    assert result.exit_code == 1 and result.stderr.startswith("Error: ") and words in result.stderr


def test_event_ports_that_collide_stop_serve_and_a_reload(router):
    assert is_refused(router, lambda: router.config_path.write_text(content(router, colliding(router))))
    second = subprocess.run(router.argv, capture_output=True, text=True, timeout=60, check=False)
    assert second.returncode == 1
    assert all("the same port on one host. Leave a port" in log for log in (router.log(), second.stderr))


def test_a_second_router_gets_the_trace_only_once_the_first_is_told_to_stop(stack):
    first = stack.start_router([], record="shared.jsonl")
    second = subprocess.run(first.argv, capture_output=True, text=True, timeout=60, check=False)
    assert second.returncode == 1 and "another router records to it" in second.stderr
    assert CliRunner().invoke(main, ["check-config", "--config", str(first.config_path)]).exit_code == 0
    first.send(signal.SIGTERM)
    assert stack.start_router([], record="shared.jsonl").exit_code() is None


def test_a_template_that_never_ends_holds_up_neither_the_next_reload_nor_the_exit(stack):
    router = stack.start_router([])
    address = f"127.0.0.1:{free_port()}"
    endless = "{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3
    router.config_path.write_text(content(router, model(chat_template=endless) | {"endpoints": [address]}))
    eventually(lambda: address in router.status())
    router.write_config()
    eventually(lambda: router.metric("config_reloads_total", result="ok"))
    router.send(signal.SIGTERM)
    eventually(lambda: router.exit_code() == 0)


def test_more_event_sockets_than_file_descriptors_do_not_end_the_router(stack):
    router = stack.start_router([])
    limit = len(list(Path(f"/proc/{router.pid}/fd").iterdir())) + 30
    resource.prlimit(router.pid, resource.RLIMIT_NOFILE, (limit, limit))
    crowded = {"address": f"127.0.0.1:{free_port()}", "events": f"tcp://*:{free_port(40)}", "ranks": 40}
    router.write_config(endpoints=[crowded])
    eventually(lambda: "raise the limit on open files" in router.log())
    assert router.exit_code() is None
