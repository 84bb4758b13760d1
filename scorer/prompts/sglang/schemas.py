"""The repairs that SGLang makes to a tool's JSON schema. The chat template prints the repaired schema."""

import copy
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

from scorer.prompts.budget import Budget
from scorer.prompts.settings import Json

_TYPE_NAMES = {
    "null": "",
    "boolean": "bool",
    "object": "map",
    "array": "arr tuple set",
    "number": "double decimal real numeric",
    "integer": "bigint smallint tinyint",
    "string": "str text varchar char enum uuid date datetime time timestamp "
    "binary blob bytea bytes varbinary",
}
_TYPES = {name: kind for kind, names in _TYPE_NAMES.items() for name in (kind, *names.split())}
# These names may go on with a size or an item type, as in `int32` and `list[str]`.
_SIZED_TYPE = re.compile(
    r"(?:(?P<integer>u?int|long|short|unsigned)|(?P<number>num|float)|(?P<array>list)|(?P<object>dict))"
    r"(?:\Z|[0-9[< \t])"
)
_POOLS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_NESTED = (
    *("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties", "not", "if", "then", "else"),
    *("contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
)
_KNOWN = f'"(?:{"|".join(_TYPE_NAMES)})"'
_ODD_TYPE = re.compile(rf'"type":(?!{_KNOWN}|\{{)'.encode())


def repaired(schema: Any, budget: Budget) -> Any:
    """The given schema is never changed. A search of its JSON, which is quick, clears most schemas."""
    try:
        data = msgspec.json.encode(schema)
        if b'"$ref"' not in data and not _ODD_TYPE.search(data):
            return schema
        budget.build(len(data) * 100)
    except UnicodeEncodeError:
        pass
    schema = copy.deepcopy(schema)
    _rename_types(schema, budget)
    if isinstance(schema, dict):
        _lift_definitions(schema, budget)
    return schema


def _children(node: Json, by_name: tuple[str, ...]) -> Iterator[Any]:
    for key in by_name:
        if isinstance(named := node.get(key), dict):
            yield from named.values()
    for key in _NESTED:
        if (nested := node.get(key)) is not None:
            yield from nested if isinstance(nested, list) else (nested,)


def _rename_types(node: Any, budget: Budget) -> None:
    """Types from databases and programming languages, such as `varchar(255)`, become JSON's."""
    budget.step()
    if not isinstance(node, dict):
        return
    if isinstance(kind := node.get("type"), list):
        node["type"] = list(dict.fromkeys(map(_json_type, kind)))
    elif kind is not None:
        node["type"] = _json_type(kind)
    for child in _children(node, _BY_NAME + _POOLS):
        _rename_types(child, budget)


def _json_type(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    name = given.partition("(")[0].strip().lower()
    sized = _SIZED_TYPE.match(name)
    return _TYPES.get(name) or (sized and sized.lastgroup) or given


def _lift_definitions(root: Json, budget: Budget) -> None:
    """Nested definitions are copied to the root if a reference looks for them there."""
    pools: dict[str, Json] = {key: {} for key in _POOLS if key not in root}
    if not pools or not _collect(root, pools, budget, is_root=True):
        return
    wanted: set[tuple[str, ...]] = set()
    seen, waiting = set(), list[Any]([root])
    while waiting:
        budget.step()
        node = waiting.pop()
        if not isinstance(node, dict | list) or id(node) in seen:
            continue
        seen.add(id(node))
        waiting += node if isinstance(node, list) else _children(node, _BY_NAME)
        if isinstance(node, dict) and isinstance(ref := node.get("$ref"), str) and ref.startswith("#/"):
            path = [step.replace("~1", "/").replace("~0", "~") for step in unquote(ref[2:]).split("/")]
            wanted.add(tuple(path[:2]))
            waiting.append(_follow(pools if path[0] in pools else root, path))
    for key, pool in pools.items():
        if lifted := {name: each for name, each in pool.items() if (key, name) in wanted}:
            root[key] = lifted


def _collect(node: Any, pools: dict[str, Json], budget: Budget, is_root: bool = False) -> bool:
    """Returns False if a name has two meanings, or if a nested schema is a root of its own."""
    budget.step()
    if not isinstance(node, dict):
        return True
    if not is_root and ("$id" in node or "id" in node):
        return False
    for key, pool in pools.items():
        if isinstance(found := node.get(key), dict):
            if any(pool.get(name, each) != each for name, each in found.items()):
                return False
            pool |= found
    return all(_collect(child, pools, budget) for child in _children(node, _BY_NAME + _POOLS))


def _follow(node: Any, path: list[str]) -> Any:
    for step in path:
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and int(step) < len(node) else None
        else:
            node = node.get(step) if isinstance(node, dict) else None
    return node
