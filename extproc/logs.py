"""One line per record, as text or JSON. Pass details as `extra=fields(...)`; never pass a prompt."""

import json
import logging
import math
import re
import sys
import time
import traceback
from datetime import UTC, datetime

from cachetools import FIFOCache

log = logging.getLogger("prefixroute")

_MAX_VALUE = 300
_MAX_THROTTLED = 4096
_BARE = re.compile(r"[\w.:/@\[\]-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def fields(**values: object) -> dict[str, object]:
    return {"fields": values}


def at_most_every(seconds: float, each: object = None, **values: object) -> dict[str, object]:
    """Takes the place of `fields` for a line that could repeat without end. `each` has a pause of its own."""
    return {"fields": values, "pause_seconds": seconds, "subject": each}


class _Throttle(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._written_at: FIFOCache[object, float] = FIFOCache(_MAX_THROTTLED)

    def filter(self, record: logging.LogRecord) -> bool:
        if not (pause := getattr(record, "pause_seconds", 0)):
            return True
        line, now = (record.pathname, record.lineno, getattr(record, "subject", None)), time.monotonic()
        if now < self._written_at.get(line, -math.inf) + pause:
            return False
        self._written_at[line] = now
        return True


def printable(text: object) -> str:
    """Text from outside, made unable to start a line or steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def _details(record: logging.LogRecord) -> dict[str, object]:
    given: dict[str, object] = getattr(record, "fields", {})
    details: dict[str, object] = {
        name: value if isinstance(value, int | float) else str(value)[:_MAX_VALUE]
        for name, value in given.items()
        if value is not None
    }
    if record.exc_info and record.exc_info[1]:
        # An exception's own message may quote a prompt; its type and place cannot.
        frames = traceback.extract_tb(record.exc_info[2])[-6:]
        details["error"] = type(record.exc_info[1]).__name__
        details["at"] = " > ".join(f"{each.filename.rpartition('/')[2]}:{each.lineno}" for each in frames)
    return details


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        details = (
            f"{name}={value if _BARE.fullmatch(str(value)) else json.dumps(value)}"
            for name, value in _details(record).items()
        )
        return " ".join((_time(record), f"{record.levelname:<7}", printable(record.getMessage()), *details))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        head = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        return json.dumps(head | _details(record))


def set_up(log_format: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    handler.addFilter(_Throttle())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    log.setLevel(level.upper())
