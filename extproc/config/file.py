"""Reads the YAML file into a `Config`, and says where it is wrong."""

import difflib
import os
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from extproc.config.schema import MAX_KEYS, Config, Secret
from extproc.errors import ConfigError
from scorer.prompts.tokenizer.files import checked_file

_MAX_MIB = 4
_MAX_BYTES = _MAX_MIB << 20
_MAX_NODES = 200_000
_TAG = "tag:yaml.org,2002:"
# To YAML this is a list and then a stray colon.
_BARE_IPV6 = re.compile(r"(?<=[ ,])\[[0-9a-fA-F:.]{2,45}\]:\d{1,5}/?")
_ODD_SPACES = re.compile("[\u00a0\u2007\u202f\u3000]")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SECRET_KEYS = ("api_key", "admin_token")
_PATH_KEYS = {"models": ("tokenizer", "chat_template"), "tls": ("cert", "key", "client_ca")}

Place = tuple[str | int, ...]


@dataclass(frozen=True)
class ConfigSource:
    path: Path | None
    flags: Mapping[str, Any]
    data: bytes
    """What the running config was read from."""
    is_pipe: bool
    """A pipe, as in `--config <(...)`, can be read only once."""

    @classmethod
    def open(cls, path: Path | None, flags: Mapping[str, Any]) -> Self:
        data = read_bytes(path, may_be_pipe=True) if path else b""
        return cls(path, flags, data, bool(path and path.is_fifo()))

    def read(self) -> bytes:
        return read_bytes(self.path) if self.path and not self.is_pipe else self.data

    def load(self, data: bytes) -> Config:
        return load_config(self.path, self.flags, data)


class _BoundedLoader(yaml.SafeLoader):
    """Stops early at a huge file, whose nodes would take hundreds of times its size in memory."""

    nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.nodes += 1
        if self.nodes > _MAX_NODES:
            raise OverflowError
        return super().compose_node(parent, index)


def read_bytes(path: Path, setting: str = "--config", may_be_pipe: bool = False) -> bytes:
    try:
        if not (may_be_pipe and path.is_fifo()):
            checked_file(path, _MAX_MIB)
        # A plain open would wait for ever at a pipe that has no writer.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}); check the {setting} path") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path}: is larger than {_MAX_MIB} MiB; check the {setting} path")
    return data


def api_keys(config: Config) -> list[str]:
    """The keys for the engines, in order of preference: those of `api_key_file`, and then `api_key`."""
    keys = config.api_key or []
    if config.api_key_file:
        path = Path(config.api_key_file)
        lines = _decoded(path, read_bytes(path, "api_key_file")).removeprefix("\ufeff").splitlines()
        written = [line for line in map(str.strip, lines) if line and not line.startswith("# ")]
        try:
            keys = TypeAdapter(list[Secret]).validate_python(written) + keys
        except ValidationError:
            written = []
        if not 0 < len(written) <= MAX_KEYS:
            raise ConfigError(f"{path}: must hold 1 to {MAX_KEYS} keys in ASCII, each alone on its line")
    return [key.get_secret_value() for key in keys]


def load_config(
    path: Path | None, flags: Mapping[str, Any] | None = None, data: bytes | None = None
) -> Config:
    """`flags` win over the file. `data` is the file's content, where the caller has read it."""
    lines: dict[Place, int] = {}
    settings: dict[str, Any] = {}
    if path:
        settings = _parse(path, read_bytes(path, may_be_pipe=True) if data is None else data, lines)
        _anchor_paths(settings, path.parent)
    flags = flags or {}
    try:
        return Config.model_validate({**settings, **flags})
    except ValidationError as error:
        found = error.errors()
        # A misspelt key also shows as a missing one; the first says it all.
        found = [each for each in found if each["type"] == "extra_forbidden"] or found
        messages = []
        for each in found[:10]:
            in_file = path and not (each["loc"] and each["loc"][0] in flags)
            messages.append(_describe(each, str(path) if in_file else "flags", lines if in_file else {}))
        raise ConfigError("\n".join(messages)) from None


def _decoded(path: Path, data: bytes) -> str:
    try:
        # PyYAML decodes bytes itself, with or without a byte order mark.
        return str(yaml.reader.Reader(data).prefix(len(data)).removesuffix("\0"))
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{path}:{line}: is not UTF-8 text; save the file as UTF-8") from None


def _parse(path: Path, data: bytes, lines: dict[Place, int]) -> dict[str, Any]:
    text = _decoded(path, data)
    try:
        try:
            node = yaml.compose(text, _BoundedLoader)
        except yaml.MarkedYAMLError:
            node = yaml.compose(_BARE_IPV6.sub(r'"\g<0>"', text), _BoundedLoader)
        if node is not None:
            _index(path, node, (), lines)
        settings = None if node is None else yaml.SafeLoader("").construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # YAML takes a secret that starts with * or ! for an alias or a tag, and would quote it.
        problem = re.sub(r" '[^']{4,}'$", "", error.problem or "")
        raise ConfigError(f"{path}:{line}: is not valid YAML: {problem}; {_advice(text)}") from None
    except (OverflowError, RecursionError):
        raise ConfigError(
            f"{path}: is too large or too deep once its aliases are expanded; simplify it"
        ) from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise ConfigError(
            f"{path}: is not plain YAML ({type(error).__name__}); save it as UTF-8 text, without tags"
        ) from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: holds no settings; it needs at least `endpoints:`")
    # A key with nothing after it, as when all its entries are commented out, is not set.
    return {
        key: value for key, value in settings.items() if value is not None or key not in Config.model_fields
    }


def _advice(text: str) -> str:
    if "\t" in text:
        return "use spaces, not tabs"
    if _ODD_SPACES.search(text):
        return "replace its no-break spaces with plain ones"
    return "check the indentation, and put quotes round a value that starts with [, {, ! or *"


def _index(path: Path, node: yaml.Node, place: Place, lines: dict[Place, int]) -> int:
    """Notes each setting's line, and refuses repeated keys, of which YAML would keep the last.

    Returns the length of the node's text, with its aliases expanded.
    """
    lines.setdefault(place, node.start_mark.line + 1)
    if len(lines) > _MAX_NODES or len(place) > 32:
        raise OverflowError
    length = 0
    if isinstance(node, yaml.ScalarNode):
        # JSON writes an emoji as two escapes, which YAML leaves as two halves.
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if found := _NOT_TEXT.search(node.value):
            raise ConfigError(f"{path}:{lines[place]}: {_name(place)} holds {found[0]!a}; remove that escape")
        length = len(node.value)
    if node.tag == _TAG + "timestamp" or (
        node.tag in (_TAG + "int", _TAG + "float") and "default_chat_template_kwargs" not in place
    ):
        # Each setting knows its own type. YAML's guess would read 010 as 8, and the revision 1.10 as 1.1.
        node.tag = _TAG + "str"
    elif isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            length += _index(path, item, (*place, position), lines)
            _check_length(length)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{path}:{line}: has a list or map as a key; put quotes round the value")
            inner = (*place, key.value)
            if inner in lines:
                raise ConfigError(f"{path}:{line}: {_name(inner)} repeats line {lines[inner]}; keep one")
            lines[inner] = line
            length += len(key.value) + _index(path, value, inner, lines)
            _check_length(length)
    return length


def _check_length(length: int) -> None:
    if length > _MAX_BYTES:
        raise OverflowError


def _anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    """A relative path means the one beside the config file, where there is such."""
    for key in ("record", "api_key_file"):
        if isinstance(name := settings.get(key), str) and name.strip():
            settings[key] = str(folder / os.path.expanduser(name.strip()))  # noqa: PTH111 (it never raises)
    for section, keys in _PATH_KEYS.items():
        entries = settings.get(section)
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, dict):
                continue
            for key in keys:
                value = entry.get(key)
                try:
                    if (
                        isinstance(value, str)
                        and value
                        and (near := folder / Path(value).expanduser()).exists()
                    ):
                        entry[key] = str(near)
                except (OSError, RuntimeError):
                    pass  # Too long for a path: a literal template.


def _describe(error: ErrorDetails, source: str, lines: dict[Place, int]) -> str:
    place = error["loc"]
    line = next((lines[place[:end]] for end in range(len(place), 0, -1) if place[:end] in lines), None)
    if error["type"] == "extra_forbidden":
        valid = _keys_at(place[:-1])
        nearest = difflib.get_close_matches(str(place[-1]).lower(), valid, 1, 0.5)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"valid keys are {', '.join(valid)}"
        problem = f"is not a setting; {hint}"
    elif error["type"] == "missing":
        problem = "is missing; add it"
    elif error["type"] == "value_error":
        problem = error["msg"].removeprefix("Value error, ")
    else:
        is_plain = isinstance(error["input"], str | int | float) and place[0] not in _SECRET_KEYS
        found = f", found {error['input']!r:.80}" if is_plain else ""
        expected = "input should be keys and values" if error["type"] == "model_type" else error["msg"]
        problem = f"{expected[0].lower()}{expected[1:]}{found}"
    return ": ".join(filter(None, (f"{source}:{line}" if line else source, _name(place), problem)))


def _name(place: Place) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{repr(part)[1:-1]}" for part in place)
    return "".join(parts).removeprefix(".")


def _keys_at(place: Place) -> list[str]:
    section: type[BaseModel] = Config
    for part in place:
        if isinstance(part, str):
            annotation = section.model_fields[part].annotation
            kinds: tuple[Any, ...] = (annotation, *typing.get_args(annotation))
            section = next(kind for kind in kinds if hasattr(kind, "model_fields"))
    return list(section.model_fields)
