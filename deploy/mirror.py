"""Keeps a copy of the compose stack's config files that every user can read: `mirror.py FROM TO READY_FILE`.

The services run as users of their own, who cannot read a checkout that was made under a strict umask.
"""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

# The router reads no larger file, so this leaves out only such things as weights beside a tokenizer.
MAX_BYTES = 128 << 20


def mirror(source: Path, target: Path, copied: dict[Path, object]) -> None:
    """One pass. `copied` remembers each file's version, so that only changes are written."""
    wanted = set()
    for file in source.rglob("*"):
        # An editor may remove its own files at any moment.
        with suppress(FileNotFoundError):
            if not file.is_file() or (stat := file.stat()).st_size > MAX_BYTES:
                continue
            copy, version = target / file.relative_to(source), (stat.st_ino, stat.st_size, stat.st_ctime_ns)
            wanted.add(copy)
            if copied.get(copy) != version:
                _replace(file, copy)
                copied[copy] = version
    for copy in [each for each in target.rglob("*") if each.is_file() and each not in wanted]:
        copy.unlink()
        copied.pop(copy, None)


def _replace(file: Path, copy: Path) -> None:
    """A reader sees the old file or the new one, and never a part."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    partial = copy.with_name(f".{copy.name}.partial")
    shutil.copyfile(file, partial)
    partial.replace(copy)


if __name__ == "__main__":
    source, target, ready = map(Path, sys.argv[1:])
    copied: dict[Path, object] = {}
    mirror(source, target, copied)
    ready.touch()
    while True:
        time.sleep(0.5)
        mirror(source, target, copied)
