"""Reads the Dockerfile, and runs its install steps in a folder that stands for the images' root."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from tests.tools import ROOT


@dataclass
class Stage:
    base: str
    steps: list = field(default_factory=list)
    """Pairs of an instruction and its arguments. Those of the base stage come first."""

    def all(self, instruction):
        return [arguments for each, arguments in self.steps if each == instruction]

    def argv(self, instruction):
        """The arguments of the last ENTRYPOINT, CMD or HEALTHCHECK."""
        found = self.all(instruction)
        return json.loads(found[-1][found[-1].index("[") :]) if found else []

    @property
    def environment(self):
        return dict(pair.split("=", 1) for line in self.all("ENV") for pair in line.split())


def read_stages():
    stages = {}
    text = re.sub(r"(?m)^#.*$", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", " ")
    for instruction, arguments in (line.split(None, 1) for line in text.splitlines() if line.strip()):
        if instruction == "FROM":
            base, _, name = arguments.split()
            parent = stages.get(base, Stage(base))
            stage = stages[name] = Stage(parent.base, list(parent.steps))
        else:
            stage.steps.append((instruction, arguments))
    return stages


def is_in_context(path):
    """Applies .dockerignore, in which the last pattern that matches the path or a folder above it wins."""
    is_sent = True
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if any(fnmatch(str(each), line.removeprefix("!")) for each in (path, *path.parents[:-1])):
            is_sent = line.startswith("!")
    return is_sent


class Images:
    def __init__(self, root):
        self.root = root
        self.stages = read_stages()

    def inside(self, text):
        return re.sub(r"(?<![\w/.])/(?=opt/|src\b|e2e\b)", f"{self.root}/", text)

    def folder(self, name):
        """The folder in which that stage's processes start."""
        return Path(self.inside([str(self.root), *self.stages[name].all("WORKDIR")][-1]))

    def build(self):
        with ThreadPoolExecutor() as threads:
            list(threads.map(self._run, ("build", "e2e")))
        # As in the image, only what the runtime copies outlives the build stage.
        for arguments in self.stages["runtime"].all("COPY"):
            source, target = map(self.inside, arguments.split()[1:])
            if source != target:
                shutil.copytree(source, target, dirs_exist_ok=True)
        shutil.rmtree(self.folder("build"))

    def _run(self, name):
        folder = self.folder(name)
        folder.mkdir(parents=True)
        # python3 is the Python of the tests. Bytecode would only cost time here.
        path = f"{Path(sys.base_prefix) / 'bin'}{os.pathsep}{os.defpath}"
        environment = os.environ | {"PATH": path, "PIP_COMPILE": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        for instruction, arguments in self.stages[name].steps:
            if instruction == "COPY":
                *sources, target = (each for each in arguments.split() if not each.startswith("--"))
                for source in sources:
                    _copy(Path(source), folder / target)
            elif instruction == "RUN":
                command = self.inside(re.sub(r"^--mount=\S+", "", arguments))
                done = subprocess.run(
                    command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
                )
                assert done.returncode == 0, f"{command}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"


def _copy(source, target):
    assert is_in_context(source), f"the Dockerfile copies {source}, which .dockerignore leaves out"
    if (ROOT / source).is_dir():
        shutil.copytree(
            ROOT / source,
            target,
            ignore=lambda folder, names: [
                name for name in names if not is_in_context(Path(folder, name).relative_to(ROOT))
            ],
        )
    else:
        target.mkdir(exist_ok=True)
        shutil.copy(ROOT / source, target)
