"""Runs a pod of the installed Deployment as a kubelet would, from its commands, probes and hooks.

The pod has a network of its own, and finds its service account's token where a real pod does. Local programs
stand in for the images, and folders for the volumes.
"""

import base64
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil

from fleetsim.stack import Process, RouterProcess, envoy_binary
from tests.kubernetes.cluster import API_HOST, API_PORT, wait_until
from tests.kubernetes.network import Network
from tests.stack import PATIENT_SECONDS
from tests.tools import ROOT, tool

_MOUNT_FILES = (
    "mount -t tmpfs tmpfs /var/run && mkdir -p /var/run/secrets/kubernetes.io"
    ' && ln -s "$0/account" /var/run/secrets/kubernetes.io/serviceaccount'
    ' && mount --bind "$0/hosts" /etc/hosts && exec "$@"'
)


class RouterPod:
    def __init__(self, cluster, stack, namespace, hosts=""):
        """`hosts` are lines for the pod's /etc/hosts, which stands in for the cluster's DNS."""
        self._cluster, self._stack, self._namespace = cluster, stack, namespace
        deployment = cluster.call("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments/prefixroute")
        self._spec = deployment["spec"]["template"]["spec"]
        self._root = Path(tempfile.mkdtemp(dir=stack.folder))
        self.network = Network()
        self.ip = cluster.network.attach(self.network)
        self.url = f"http://{self.ip}:8080"
        self.name = f"prefixroute-{self.ip.rpartition('.')[2]}"
        self.uid = str(uuid.uuid4())
        (self._root / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}\n")
        self._sidecars = []
        self._write_volumes()
        with self.network:
            for container in self._spec.get("initContainers", ()):
                if container.get("restartPolicy") == "Always":
                    self._sidecars.append(self._start(Process, container).wait_ready())
                else:
                    subprocess.run(self._argv(container), check=True)
            self.router = self._start(RouterProcess, self._spec["containers"][0])
        self.router.settings = {"metrics": f"{self.ip}:9090", "admin": "127.0.0.1:9091"}

    def wait_ready(self):
        self.router.wait_ready()
        return self

    def status(self):
        with self.network:
            return self.router.status()

    def peers(self):
        """The addresses that any of the pod's processes has a connection to."""
        with self.network:
            return {each.raddr.ip for each in psutil.net_connections() if each.pid and each.raddr}

    def start_pre_stop(self):
        container = self._spec["containers"][0]
        with self.network:
            return subprocess.Popen(
                self._argv(container, container["lifecycle"]["preStop"]["exec"]["command"])
            )

    def stop(self):
        """Sends the SIGTERM that follows the preStop hook, and waits for each container to end."""
        for process in (self.router, *self._sidecars):
            process.send(signal.SIGTERM)
            wait_until(lambda process=process: process.exit_code() is not None)

    def _write_volumes(self):
        account = self._root / "account"
        account.mkdir()
        token = self._cluster.token(self._namespace, self._spec["serviceAccountName"])
        (account / "token").write_text(token)
        (account / "namespace").write_text(self._namespace)
        shutil.copy(self._cluster.ca_path, account / "ca.crt")
        for volume in self._spec["volumes"]:
            folder = self._root / volume["name"]
            if "hostPath" in volume:
                folder.symlink_to(volume["hostPath"]["path"])
                continue
            folder.mkdir()
            if "configMap" in volume:
                for name, text in self._data("configmaps", volume["configMap"]["name"]).items():
                    (folder / name).write_text(self._moved(self._spec["containers"][0], text))
            elif "secret" in volume:
                for name, text in self._data("secrets", volume["secret"]["secretName"]).items():
                    (folder / name).write_bytes(base64.b64decode(text))

    def _data(self, plural, name):
        return self._cluster.call("GET", f"/api/v1/namespaces/{self._namespace}/{plural}/{name}")["data"]

    def _moved(self, container, text):
        folders = {each["mountPath"]: self._root / each["name"] for each in container["volumeMounts"]}
        return re.sub(r"(?<![\w/])/\w+", lambda found: str(folders.get(found[0], found[0])), text)

    def _argv(self, container, command=None):
        environment = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "PYTHONPATH": ROOT,
            "KUBERNETES_SERVICE_HOST": API_HOST,
            "KUBERNETES_SERVICE_PORT": API_PORT,
        }
        for each in container.get("env", ()):
            if secret := each.get("valueFrom", {}).get("secretKeyRef"):
                value = base64.b64decode(self._data("secrets", secret["name"])[secret["key"]]).decode()
            elif field := each.get("valueFrom", {}).get("fieldRef"):
                fields = {"metadata.name": self.name, "metadata.uid": self.uid, "status.podIP": self.ip}
                value = fields[field["fieldPath"]]
            else:
                value = self._moved(container, each["value"])
            environment[each["name"]] = value
        command = command or [*container.get("command", ()), *container.get("args", ())]
        return [
            *("env", "-i", *(f"{name}={value}" for name, value in environment.items())),
            *(tool("unshare"), "--mount", "sh", "-c", _MOUNT_FILES, self._root),
            *([envoy_binary()] if container["name"] == "envoy" else []),
            *(self._moved(container, each) for each in command),
        ]

    def _start(self, kind, container):
        probe = container["readinessProbe"]
        if http := probe.get("httpGet"):
            port = next(each["containerPort"] for each in container["ports"] if each["name"] == http["port"])
            ready_at = f"http://{self.ip}:{port}{http['path']}"
        else:
            ready_at = f"{self.ip}:{probe['tcpSocket']['port']}"
        return self._stack.spawn(kind, container["name"], self._argv(container), ready_at)


def chart_values(stack, source, **more):
    """For the tiny model, on a volume."""
    return {
        "config": {
            "models": [{"name": "tiny", "tokenizer": "/tokenizer"}],
            "deadline_seconds": PATIENT_SECONDS,
        },
        "tokenizer": {"volume": {"hostPath": {"path": str(stack.tokenizer)}}},
        "engines": source.values,
        **more,
    }
