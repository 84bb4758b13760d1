"""What the config files and traces in `inputs/` load as, also when they are saved in other encodings."""

import gzip
import json
import os
from unittest import mock

from click.testing import CliRunner
from pydantic import SecretStr

from extproc.cli import main
from extproc.config.file import load_config
from fleetsim.simulate.rivals import POLICIES
from fleetsim.simulate.traces import read_trace
from tests.released.compare import INPUTS, shape

SAVED_AS = {
    "UTF-8": str.encode,
    "UTF-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16LE with a BOM": lambda text: f"\ufeff{text}".encode("utf-16-le"),
    "UTF-16BE with a BOM": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}
TRACES_SAVED_AS = SAVED_AS | {
    "UTF-16LE": lambda text: text.encode("utf-16-le"),
    "UTF-32 with a BOM": lambda text: text.encode("utf-32"),
    "a BOM on each line, as from `cat`": lambda text: (
        "\ufeff" + text.replace("}\n{", "}\n\ufeff{")
    ).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzipped UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
}
ENVIRONMENT = {"PREFIXROUTE_ADMIN_TOKEN": "token from the environment", "PREFIXROUTE_API_KEY": "its key"}


def read_configs(folder):
    with mock.patch.dict(os.environ, ENVIRONMENT):
        return _read_all("configs", SAVED_AS, settings_of, folder)


def read_traces(folder):
    arguments = ["simulate", str(INPUTS / "traces/mooncake.jsonl"), "--json", "--policy=default"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return {
        "files": _read_all("traces", TRACES_SAVED_AS, _requests_of, folder),
        "simulate --json": shape(json.loads(result.stdout)),
        "policies": list(POLICIES),
    }


def _read_all(kind, encodings, load, folder):
    facts = {}
    for path in sorted((INPUTS / kind).iterdir()):
        content, same = load(path), []
        for name, encode in encodings.items():
            (folder / path.name).write_bytes(encode(path.read_text(encoding="utf-8")))
            try:
                if load(folder / path.name) == content:
                    same.append(name)
            except Exception as error:
                print(f"{path.name} as {name}: {error}")
        facts[path.name] = {"loads_as": content, "the_same_when_saved_as": same}
    return facts


def settings_of(path):
    settings = load_config(path).model_dump()
    # The release took one key, which is now a list of one.
    (settings["api_key"],) = settings["api_key"] or [None]
    return _plain(settings)


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return {"length": len(value)} | {str(at): _plain(each) for at, each in enumerate(value)}
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def _requests_of(path):
    return [
        f"at {call.at_s:.3f} s: {call.prompt_length} tokens in, {call.output_length} out"
        + (f", for {call.tenant}" if call.tenant else "")
        for first in read_trace(path).calls
        for call in [first, *first.later_turns]
    ]
