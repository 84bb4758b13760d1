"""The two ways to list engines in a cluster, behind one interface."""

import uuid
from contextlib import suppress
from urllib.error import HTTPError

PORT = 8000


class Slices:
    """The Service `vllm`, with two endpoints to a slice."""

    def __init__(self, cluster, namespace):
        self.cluster, self.namespace = cluster, namespace
        self.values = {"service": "vllm", "port": "api"}
        self._path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        self._slices = {}

    def add(self, ip, uid=None):
        """A new pod, also where the address had one."""
        self._write(ip, {"addresses": [ip], "targetRef": {"uid": uid or str(uuid.uuid4())}, "conditions": {}})

    def set_ready(self, ip, ready):
        self._write(ip, self._slice(ip)[1][ip] | {"conditions": {"ready": ready}})

    def terminate(self, ip):
        conditions = {"ready": False, "serving": True, "terminating": True}
        self._write(ip, self._slice(ip)[1][ip] | {"conditions": conditions})

    def remove(self, ip):
        self._write(ip, None)

    def _slice(self, ip):
        name = f"vllm-{int(ip.rpartition('.')[2]) // 2}"
        return name, self._slices.setdefault(name, {})

    def _write(self, ip, endpoint):
        name, endpoints = self._slice(ip)
        endpoints[ip] = endpoint
        body = {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": "vllm"}},
            "addressType": "IPv4",
            "ports": [{"name": "events", "port": 5557}, {"name": "api", "port": PORT}],
            "endpoints": list(filter(None, endpoints.values())),
        }
        if body["endpoints"]:
            self.cluster.call("PATCH", f"{self._path}/{name}", body)
        else:
            self.cluster.call("DELETE", f"{self._path}/{name}")


class Pool:
    """The InferencePool `vllm`, and its pods."""

    def __init__(self, cluster, namespace):
        self.cluster, self.namespace = cluster, namespace
        self.values = {"inferencePool": "vllm"}
        self.path = f"/apis/inference.networking.k8s.io/v1/namespaces/{namespace}/inferencepools/vllm"
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self.select("vllm")

    def select(self, app, ports=(PORT,), **picker):
        spec = {
            "selector": {"matchLabels": {"app": app, "role": "decode"}},
            "targetPorts": [{"number": port} for port in ports],
            "endpointPickerRef": {"name": "prefixroute", "port": {"number": 9002}, **picker},
        }
        head = {"apiVersion": "inference.networking.k8s.io/v1", "kind": "InferencePool"}
        self.cluster.call("PATCH", self.path, head | {"metadata": {"name": "vllm"}, "spec": spec})

    def add(self, ip, app="vllm"):
        with suppress(HTTPError):
            self.remove(ip)
        pod = {
            "metadata": {"name": ip, "labels": {"app": app, "role": "decode"}},
            # With a node, a deleted pod stays as terminating.
            "spec": {"nodeName": "node", "containers": [{"name": "vllm", "image": "vllm"}]},
        }
        self.cluster.call("POST", self._pods, pod)
        self.set_ready(ip, True)

    def set_ready(self, ip, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": conditions}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": ip}, "status": status}
        self.cluster.call("PATCH", f"{self._pods}/{ip}/status", pod)

    def terminate(self, ip):
        self.cluster.call("DELETE", f"{self._pods}/{ip}")

    def remove(self, ip):
        self.cluster.call("DELETE", f"{self._pods}/{ip}?gracePeriodSeconds=0")
