"""Checks a file that a setting names, before anything opens it."""

import errno
import stat
from pathlib import Path


def checked_file(path: str | Path, max_mib: int) -> Path:
    """Raises OSError for what is unsafe to read: a pipe may block for ever, and a device may never end."""
    found = Path(path).stat()
    if not stat.S_ISREG(found.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    if found.st_size > max_mib << 20:
        raise OSError(errno.EFBIG, f"Larger than {max_mib} MiB", str(path))
    return Path(path)
