"""Runs a compose project's own command lines, health checks and config files as native processes.

Each service gets a loopback address of its own, so ports stay as they are. That address replaces the
service's name everywhere, and 0.0.0.0 and 127.0.0.1 within the service. Mounts become temporary folders.
That needs a copy of the config files for each service, so the `config` service is left out.
"""

import json
import os
import random
import re
import subprocess
from pathlib import Path

from fleetsim.stack import Process, envoy_binary
from tests import waiting
from tests.tools import ROOT, tool


def compose_config(*files):
    """The services, as Compose itself merges and checks them."""
    argv = [tool("docker-compose"), *(f"--file=deploy/{file}" for file in files), "--profile=*"]
    done = subprocess.run([*argv, "config", "--format=json"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def folders_of(services, name):
    """By a service's mount points, the checkout's folders that the `config` service mirrors there."""
    mounts = {each["target"]: each["source"] for each in services["config"]["volumes"]}
    mirrored = {
        volume: Path(mounts[target.replace("/to/", "/from/")])
        for target, volume in mounts.items()
        if target.startswith("/to/")
    }
    own = services[name].get("volumes", ())
    return {each["target"]: mirrored[each["source"]] for each in own if each["source"] in mirrored}


def eventually(read, what):
    return waiting.eventually(read, 90, what)


class NativeCompose:
    def __init__(self, services, images, stack):
        self._services, self._images, self._stack = services, images, stack
        network = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
        self.hosts = {
            name: f"{network}.{at}" for at, name in enumerate([*services, "host.docker.internal"], 1)
        }
        for name, service in services.items():
            if shared := service.get("network_mode", "").partition("service:")[2]:
                self.hosts[name] = self.hosts[shared]
        # It listens nowhere, and the one address that it writes down is Envoy's.
        self.hosts["prepare"] = self.hosts["envoy"]
        self.edits = {}
        """What a user would change in each mounted file, by its path."""
        self._processes = {}

    def up(self, *names):
        for name in names:
            if name not in self._processes:
                self._start(name)

    def run(self, name, again=False):
        """Returns the service's exit code and output."""
        (self._start if again else self.up)(name)
        process = self._processes[name]
        eventually(lambda: process.exit_code() is not None, f"{name} to end")
        return process.exit_code(), process.log()

    def is_healthy(self, name):
        process = self._processes[name]
        assert process.exit_code() is None, f"{name} ended:\n{process.log()}"
        check = self._stage(name).argv("HEALTHCHECK")
        assert check, f"{name} has no health check"
        return subprocess.run(self._in_container(name, check), capture_output=True).returncode == 0

    def _start(self, name):
        service = self._services[name]
        needs = {other: need for other, need in service.get("depends_on", {}).items() if other != "config"}
        self.up(*needs)
        for other, need in needs.items():
            if need["condition"] == "service_completed_successfully":
                code, output = self.run(other)
                assert code == 0, output
            elif need["condition"] == "service_healthy":
                eventually(lambda other=other: self.is_healthy(other), f"{other} to be healthy")
        for mount in service.get("volumes", ()):
            self._fill(name, mount)
        argv = self._in_container(name, self._argv(name))
        self._processes[name] = self._stack.spawn(Process, name, argv, "")

    def _stage(self, name):
        build = self._services[name].get("build")
        return build and self._images.stages[build["target"]]

    def _argv(self, name):
        service, stage = self._services[name], self._stage(name)
        command = service.get("command") or []
        if service.get("entrypoint"):
            return service["entrypoint"] + command
        if stage:
            return stage.argv("ENTRYPOINT") + (command or stage.argv("CMD"))
        if name == "envoy":
            return [str(envoy_binary()), *command[1:]]
        return [tool(name), *command]

    def _in_container(self, name, argv):
        service, stage = self._services[name], self._stage(name)
        environment = (stage.environment if stage else {}) | service.get("environment", {})
        pairs = [f"{key}={value}".replace("$PATH", os.defpath) for key, value in environment.items() if value]
        folder = self._images.folder(service["build"]["target"]) if stage else self._stack.folder
        words = [self._swap(name, self._images.inside(word)) for word in (*pairs, *argv)]
        return ["env", "--ignore-environment", f"--chdir={folder}", *words]

    def _place(self, name, mount):
        is_config = mount["target"] in folders_of(self._services, name)
        return self._stack.folder / (name if is_config else "volumes") / mount["source"]

    def _fill(self, name, mount):
        source, place = folders_of(self._services, name).get(mount["target"]), self._place(name, mount)
        place.mkdir(parents=True, exist_ok=True)
        for file in filter(Path.is_file, source.iterdir()) if source else ():
            (place / file.name).write_text(self._swap(name, self.edits.get(file, str)(file.read_text())))

    def _swap(self, name, text):
        places = {each["target"]: self._place(name, each) for each in self._services[name].get("volumes", ())}
        if places:
            targets = "|".join(map(re.escape, places))
            text = re.sub(rf"(?<![\w/.])({targets})\b", lambda found: str(places[found[1]]), text)
        text = re.sub(r"\b(0\.0\.0\.0|127\.0\.0\.1)\b", self.hosts[name], text)
        for host, address in self.hosts.items():
            # As in `router:9002`, or in Envoy's `address: router`.
            text = re.sub(rf"(?m)\b{re.escape(host)}(?=:\d)|(?<=address: ){re.escape(host)}$", address, text)
        return text
