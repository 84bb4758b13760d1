"""Appends lines to the trace file on a thread of its own, so that no disk can hold up a request."""

import queue
import threading
from pathlib import Path

from prometheus_client import Counter

from extproc.errors import ConfigError
from extproc.logs import fields, log

_MAX_QUEUED_LINES = 4096
_MAX_FILE_BYTES = 256 << 20


class TraceFile:
    """A full file becomes `FILE.1`, which replaces the one before it."""

    def __init__(self, path: Path, results: Counter, max_bytes: int = _MAX_FILE_BYTES) -> None:
        try:
            with path.open("ab") as file:
                self._bytes = file.tell()
        except OSError as error:
            raise ConfigError(
                f"record: cannot write {path} ({error.strerror}); name a file in a folder that is writable"
            ) from None
        self._path = path
        self._results = results
        self._max_bytes = max_bytes
        self._lines: queue.Queue[tuple[bytes, bool]] = queue.Queue(_MAX_QUEUED_LINES)
        self._is_failing = self._must_rotate = False
        self._closing = threading.Event()
        self.epoch = 0
        """Rises with each new file and each lost line. A line must not refer to one of an earlier epoch."""
        self._thread = threading.Thread(target=self._write_all, name="trace", daemon=True)
        self._thread.start()

    def append(self, line: bytes) -> None:
        try:
            self._lines.put_nowait((line, self._must_rotate))
        except queue.Full:
            self.epoch += 1
            self._results.labels("dropped").inc()
            return
        self._bytes += len(line)
        self._must_rotate = self._bytes >= self._max_bytes
        if self._must_rotate:
            self._bytes = 0
            self.epoch += 1

    def close(self) -> None:
        self._closing.set()
        self._thread.join(timeout=2)

    def _write_all(self) -> None:
        # Waking for each line would cost the event loop more than the line does.
        is_closing = False
        while not is_closing:
            is_closing = self._closing.wait(0.2)
            lines: list[bytes] = []
            for _ in range(self._lines.qsize()):
                line, starts_a_file = self._lines.get_nowait()
                if starts_a_file:
                    self._write(lines, then_rotate=True)
                    lines = []
                lines.append(line)
            if lines:
                self._write(lines, then_rotate=False)

    def _write(self, lines: list[bytes], then_rotate: bool) -> None:
        data = b"".join(lines)
        try:
            with self._path.open("ab", buffering=0) as file:
                start = file.tell()
                if file.write(data) != len(data):
                    # Half a line would make the whole trace unreadable.
                    file.truncate(start)
                    raise OSError(0, "the disk is full")
            if then_rotate and self._path.is_file():
                self._path.replace(f"{self._path}.1")
        except OSError as error:
            self.epoch += 1
            self._results.labels("failed").inc(len(lines))
            if not self._is_failing:
                log.error("the trace cannot be written", extra=fields(file=self._path, cause=error.strerror))
            self._is_failing = True
        else:
            self._results.labels("written").inc(len(lines))
            self._is_failing = False
