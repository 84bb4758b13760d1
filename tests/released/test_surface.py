"""The commands, files and chart values of a release still work. README.md says how this is checked."""

import pytest

from tests.released import chart, commands, files
from tests.released.compare import losses, recorded


@pytest.mark.parametrize(
    ("part", "read"),
    [
        ("commands", lambda _: commands.read()),
        ("configs", files.read_configs),
        ("traces", files.read_traces),
        ("chart", chart.read),
    ],
    ids=["commands", "configs", "traces", "chart"],
)
def test_nothing_is_lost(part, read, tmp_path):
    found = losses(recorded(part), read(tmp_path))
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("new", "count"),
    [
        ({"a": {"b": 1, "c": 2}, "list": [2, 3, 1], "minimum": 0, "more": 1}, 0),
        ({"a": {"b": 2}, "list": [1, 2]}, 1),
        ({"a": {}, "list": [1]}, 2),
        ({"a": 1, "list": [1, 2], "minimum": 2, "maximum": 9}, 3),
    ],
)
def test_the_comparison_allows_only_additions(new, count):
    assert len(losses({"a": {"b": 1}, "list": [1, 2], "minimum": 1, "maximum": None}, new)) == count


def test_a_changed_default_does_not_excuse_a_stated_value():
    assert not losses({"a.yaml": {"paths": None}}, {"a.yaml": {"paths": "inference"}})
    assert losses({"a.yaml": {"paths": "all"}}, {"a.yaml": {"paths": "inference"}})
