"""All that a release offered is still there. README.md says how this works."""

import pkgutil

import pytest

from tests.released import chart, commands, files, library
from tests.released.compare import RELEASES, losses, recorded

for_each_release = pytest.mark.parametrize("release", RELEASES)


@for_each_release
def test_library(release):
    found = []
    for name, old in recorded(release, "library").items():
        thing = pkgutil.resolve_name(name)
        if "same_as" in old:
            assert thing is pkgutil.resolve_name(old["same_as"]), name
            continue
        new = library.describe(thing)
        before, after = (each.pop("methods", {}) | {"": each.pop("signature", "")} for each in (old, new))
        found += losses(old, new, name)
        for method, signature in before.items():
            broken = library.broken_calls(signature, after[method]) if method in after else ["it is gone"]
            found += [f"{name} {method}: {each}" for each in broken]
    assert not found, "\n".join(found)


@for_each_release
def test_exports(release):
    exported = [
        name for name in recorded(release, "library") if name.startswith(("scorer:", "scorer.prompts:"))
    ]
    assert losses(exported, library.public_names(), "__all__") == []


@for_each_release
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
def test_nothing_is_lost(release, part, read, tmp_path):
    found = losses(recorded(release, part), read(tmp_path))
    assert not found, "\n".join(found)


def test_the_first_release_is_recorded():
    assert "7eb84b6" in RELEASES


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


@pytest.mark.parametrize(
    ("new", "works"),
    [
        ("a, b=1, new=None, *, c=2", True),
        ("a=None, b=1, c=2", True),
        ("a, renamed=1, *, b=1, c=2", True),
        ("a, renamed=1, *, c=2", False),
        ("a, new=None, b=1, *, c=2", False),
        ("b=1, a=None, *, c=2", False),
        ("a, b=5, *, c=2", False),
        ("a, b, *, c=2", False),
        ("a, *, b=1, c=2", False),
        ("a, b=1, *, c=2, new", False),
    ],
)
def test_a_signature_must_take_every_old_call(new, works):
    assert (library.broken_calls("a, b=1, *, c=2", new) == []) is works
