"""Finds what a release offered and today's code does not."""

import json
from pathlib import Path

from tests.released.changed_defaults import CHANGED_DEFAULTS

HERE = Path(__file__).resolve().parent
INPUTS = HERE / "inputs"
RECORD = HERE / "record"


def recorded(part):
    return json.loads((RECORD / f"{part}.json").read_bytes())


def losses(old, new, place=""):
    """Describe each way in which `new` offers less than `old`.

    A dict may gain keys, a list may gain items, and a `minimum` or `maximum` may widen or go. All else must
    be equal. So a record keeps a list as JSON text where its order or length matters.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        found = []
        for key, value in old.items():
            here = f"{place}.{key}"
            if any(here.endswith(f".{name}") and value == was for name, was in CHANGED_DEFAULTS.items()):
                continue
            if key in ("minimum", "maximum"):
                limit = new.get(key)
                widest = min if key == "minimum" else max
                if limit is not None and (value is None or widest(value, limit) != limit):
                    found.append(f"{here} narrowed from {value} to {limit}")
            elif key in new:
                found += losses(value, new[key], here)
            else:
                found.append(f"{here} is gone")
        return found
    if isinstance(old, list) and isinstance(new, list):
        return [f"{place} lost {item!r}" for item in old if item not in new]
    return [] if old == new else [f"{place} changed from {old!r} to {new!r}"]


def shape(value):
    """Replace each value in a JSON answer with its type. A list is represented by its first item."""
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    if isinstance(value, list):
        return {"items": shape(value[0])} if value else {}
    return {bool: "boolean", int: "number", float: "number", str: "string", type(None): "null"}[type(value)]
