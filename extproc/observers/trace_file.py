"""Appends lines to the trace file on a thread of its own, so that no disk can hold up a request."""

import errno
import fcntl
import io
import os
import queue
import threading
from contextlib import suppress
from pathlib import Path

from prometheus_client import Counter

from extproc.errors import ConfigError
from extproc.logs import fields, log

_MAX_QUEUED_BYTES = 4 << 20
_MAX_FILE_BYTES = 256 << 20


def check_writable(path: Path) -> None:
    """It neither makes nor locks the file, so it may run beside the router that records there."""
    try:
        if path.exists():
            with path.open("a+b", buffering=0) as file:
                file.tell()  # A pipe fails here. It would block once its reader is slow.
        elif not os.access(f"{path.parent}/", os.W_OK):
            raise OSError(errno.ENOENT, "its folder is missing or read-only")
    except OSError as error:
        raise _cannot_write(path, error) from None


def _cannot_write(path: Path, error: OSError) -> ConfigError:
    is_taken = isinstance(error, BlockingIOError)
    fix = (
        "stop that one first, or give each router a file of its own"
        if is_taken
        else "name a regular file in a folder that is writable"
    )
    return ConfigError(f"record: cannot write {path} ({error.strerror}); {fix}")


class TraceFile:
    """A full file becomes `FILE.1`, which replaces the one before it.

    If two routers rotated one file, each would throw away the other's records. So the open file is
    locked, which holds under any of its names, and ends with the process.
    """

    def __init__(self, path: Path, results: Counter, max_bytes: int = _MAX_FILE_BYTES) -> None:
        check_writable(path)
        # Rotation must move the file, and not a link to it.
        self._path = Path(os.path.realpath(path))
        self._is_owner = True
        try:
            self._file = self._open(self._path)
        except OSError as error:
            raise _cannot_write(path, error) from None
        self._bytes = self._file.tell()
        self._results = results
        self._max_bytes = max_bytes
        self._lines: queue.SimpleQueue[tuple[bytes, bool]] = queue.SimpleQueue()
        # Each count has one thread that writes it, so they need no lock.
        self._queued_bytes = self._taken_bytes = 0
        self._is_failing = self._must_rotate = False
        self._closing = threading.Event()
        self.epoch = 0
        """Rises with each new file and each lost line. A line must not refer to one of an earlier epoch."""
        self._thread = threading.Thread(target=self._write_all, name="trace", daemon=True)
        self._thread.start()

    def append(self, line: bytes) -> None:
        if self._queued_bytes - self._taken_bytes >= _MAX_QUEUED_BYTES:
            self.epoch += 1
            self._results.labels("dropped").inc()
            return
        self._lines.put((line, self._must_rotate))
        self._queued_bytes += len(line)
        self._bytes += len(line)
        self._must_rotate = self._bytes >= self._max_bytes
        if self._must_rotate:
            self._bytes = 0
            self.epoch += 1

    def hand_over(self) -> None:
        """Lets a successor start while this router drains. We still append, but no longer rotate."""
        self._is_owner = False

    def close(self) -> None:
        self._closing.set()
        self._thread.join(timeout=2)

    def _open(self, path: Path) -> io.FileIO:
        file = path.open("a+b", buffering=0)
        try:
            if self._is_owner and path.is_file():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise BlockingIOError(errno.EAGAIN, "another router records to it") from None
        except OSError as error:
            log.warning("the trace cannot be locked", extra=fields(file=path, cause=error.strerror))
        return file

    def _reopen(self) -> None:
        old, self._file = self._file, self._open(self._path)
        old.close()

    def _write_all(self) -> None:
        # Waking for each line would cost the event loop more than the line does.
        is_closing = False
        while not is_closing:
            is_closing = self._closing.wait(0.2)
            if not self._is_owner:
                with suppress(OSError):
                    fcntl.flock(self._file, fcntl.LOCK_UN)
            lines: list[bytes] = []
            for _ in range(self._lines.qsize()):
                line, starts_a_file = self._lines.get_nowait()
                self._taken_bytes += len(line)
                if starts_a_file:
                    self._write(lines, then_rotate=True)
                    lines = []
                lines.append(line)
            if lines:
                self._write(lines, then_rotate=False)
        self._file.close()

    def _write(self, lines: list[bytes], then_rotate: bool) -> None:
        try:
            # Someone may have moved or deleted the file.
            if not (
                self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
            ):
                self._reopen()
            self._append(b"".join(lines))
            if then_rotate and self._is_owner and self._path.is_file():
                older = Path(f"{self._path}.1")
                # It may be the file to which another router records.
                with suppress(PermissionError):
                    self._open(older).close()
                self._path.replace(older)
                self._reopen()
        except OSError as error:
            self.epoch += 1
            self._results.labels("failed").inc(len(lines))
            if not self._is_failing:
                log.error("the trace cannot be written", extra=fields(file=self._path, cause=error.strerror))
            self._is_failing = True
        else:
            self._results.labels("written").inc(len(lines))
            self._is_failing = False

    def _append(self, data: bytes) -> None:
        size = self._file.seek(0, os.SEEK_END)
        if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
            data = b"\n" + data  # A crash tore the last line.
        if (written := self._file.write(data)) != len(data):
            self._file.truncate(self._file.tell() - written)
            raise OSError(errno.ENOSPC, "the disk is full")
