"""Programs that `scripts/tools` installs."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def missing(reason):
    """Skip the test, or fail it in CI, where a skip would hide a broken install."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def tool(name):
    """Return the path of a program that the test needs."""
    path = shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        missing(f"{name} is not installed; see scripts/tools")
    return path
