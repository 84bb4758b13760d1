"""The programs that we compare with, each installed from PyPI into an environment of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".venv-peers"
VLLM_ROUTER, SGLANG_ROUTER, DYNAMO = "vllm-router", "sglang-router", "ai-dynamo-runtime"
VERSIONS = {VLLM_ROUTER: "0.1.17", SGLANG_ROUTER: "0.3.2", DYNAMO: "1.6.1"}


class PeerMissing(Exception):
    pass


def python_of(name: str, peers: Path = FOLDER) -> Path:
    """Return the Python of the peer's environment, installing it first if need be."""
    folder = peers / name
    python = folder / "bin" / "python"
    wanted = f"{name}=={VERSIONS[name]}"
    if any(folder.glob(f"lib/*/site-packages/{name.replace('-', '_')}-{VERSIONS[name]}.dist-info")):
        return python
    print(f"Installing {wanted} into {folder}", file=sys.stderr)
    commands: list[list[str | Path]]
    if uv := shutil.which("uv"):
        commands = [
            [uv, "venv", "--allow-existing", "-p", sys.executable, folder],
            [uv, "pip", "install", "-p", python, "--only-binary", name, wanted],
        ]
    else:
        commands = [
            [sys.executable, "-m", "venv", folder],
            [python, "-m", "pip", "install", "--only-binary", name, wanted],
        ]
    for command in commands:
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            print(done.stderr[-1000:], file=sys.stderr)
            raise PeerMissing(f"{wanted} could not be installed, so its figures are left out.")
    return python
