"""`python -m tests.released.record` writes down what the code offers, in `record/`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.released import chart, commands, files, service
from tests.released.compare import RECORD


def main():
    service.write_bootstraps()
    with TemporaryDirectory() as scratch, service.started() as pool:
        parts = {
            "commands": commands.read(),
            "configs": files.read_configs(Path(scratch)),
            "traces": files.read_traces(Path(scratch)),
            "chart": chart.read(Path(scratch)),
            "service": service.read(pool),
        }
    for part, facts in parts.items():
        (RECORD / f"{part}.json").write_text(_dump(facts) + "\n")


def _dump(value, indent=""):
    """Write JSON with each short object on one line."""
    line = json.dumps(value)
    if len(line) <= 100 or not isinstance(value, dict):
        return line
    rows = [f"{indent}  {json.dumps(key)}: {_dump(each, indent + '  ')}" for key, each in value.items()]
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


if __name__ == "__main__":
    main()
