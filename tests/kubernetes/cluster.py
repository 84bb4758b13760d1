"""A real kube-apiserver and etcd. There is no controller or kubelet: tests write what those would."""

import itertools
import json
import os
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import trustme
import yaml

from fleetsim.stack import Process, Stack, fetch
from tests.kubernetes.network import Network
from tests.tools import ROOT, tool
from tests.waiting import eventually

CHART = ROOT / "deploy/helm/prefixroute"
API_HOST, API_PORT = "192.0.2.1", 6443
_ETCD = "http://127.0.0.1:2379"
_ADMIN_TOKEN = "admin-of-the-test"


wait_until = partial(eventually, seconds=60)


@contextmanager
def running_cluster(*api_flags):
    """The caller is inside the cluster's network, where all of 192.0.2.0/24 is its own."""
    try:
        network = Network()
    except (OSError, AttributeError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot make a network namespace: {error}")
    with closing(network), network, Stack() as stack:
        network.ip(f"address add {API_HOST}/24 dev lo")
        # Pods reach each other through this namespace. The setting is the namespace's own.
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        yield Cluster(network, stack, api_flags)


class Cluster:
    def __init__(self, network, stack, api_flags):
        self.network, self.stack = network, stack
        self._numbers = itertools.count()
        self._folder = folder = stack.folder
        authority = trustme.CA()
        self.ca_path = folder / "ca.crt"
        authority.cert_pem.write_to_path(self.ca_path)
        serving = authority.issue_cert(API_HOST)
        serving.cert_chain_pems[0].write_to_path(folder / "api.crt")
        serving.private_key_pem.write_to_path(folder / "api.key")
        (folder / "tokens.csv").write_text(f"{_ADMIN_TOKEN},admin,1,system:masters\n")
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.ca_path)),
        )
        self._admin_config = self.kubeconfig({"token": _ADMIN_TOKEN})
        etcd = [tool("etcd"), f"--data-dir={folder / 'etcd'}"]
        etcd += [f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}"]
        stack.spawn(Process, "etcd", etcd, f"{_ETCD}/health").wait_ready()
        self.start_api(*api_flags)
        for crd in yaml.safe_load_all(Path(__file__).with_name("crds.yaml").read_text()):
            self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)
            wait_until(
                lambda crd=crd: self._answers("/apis/{group}/v1/{names[plural]}".format(**crd["spec"]))
            )

    def start_api(self, *flags):
        key = self._folder / "api.key"
        argv = [
            tool("kube-apiserver"),
            *(f"--etcd-servers={_ETCD}", f"--bind-address={API_HOST}", f"--secure-port={API_PORT}"),
            *(f"--tls-cert-file={self._folder / 'api.crt'}", f"--tls-private-key-file={key}"),
            *(f"--token-auth-file={self._folder / 'tokens.csv'}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(f"--service-account-issuer=https://{API_HOST}", "--service-cluster-ip-range=203.0.113.0/24"),
            *(f"--advertise-address={API_HOST}", "--endpoint-reconciler-type=none"),
            "--disable-admission-plugins=ServiceAccount",
            "--feature-gates=WatchList=false",  # Needs a newer etcd.
            *flags,
        ]
        self.api = self.stack.spawn(Process, "kube-apiserver", argv, f"{API_HOST}:{API_PORT}").wait_ready()
        wait_until(lambda: self._answers("/readyz"), seconds=120)

    def call(self, method, path, body=None):
        """PATCH is a server-side apply, which creates or replaces."""
        kind = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
        request = urllib.request.Request(
            f"https://{API_HOST}:{API_PORT}{path}{'?fieldManager=test&force=true' * (method == 'PATCH')}",
            None if body is None else json.dumps(body).encode(),
            {"authorization": f"Bearer {_ADMIN_TOKEN}", "content-type": kind},
            method=method,
        )
        try:
            with self._opener.open(request, timeout=30) as answer:
                return json.load(answer) if "json" in answer.headers["content-type"] else answer.read()
        except urllib.error.HTTPError as error:
            error.add_note(error.read().decode())
            raise

    def new_namespace(self, **labels):
        name = f"test-{next(self._numbers)}"
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        return name

    def install_chart(self, namespace, values):
        """As the release `prefixroute`."""
        values = {"image": {"repository": "prefixroute"}, "config": {"models": ["tiny"]}} | values
        done = subprocess.run(
            [tool("helm"), "upgrade", "--install", "prefixroute", CHART, "-n", namespace, "--values=-"],
            input=json.dumps(values),
            env={"KUBECONFIG": str(self._admin_config), "HOME": str(self._folder)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "unknown field" not in done.stderr, done.stderr

    def apply(self, namespace, path):
        argv = [tool("kubectl"), "apply", "--validate=strict", "-n", namespace, "-f", path]
        environment = {"KUBECONFIG": str(self._admin_config), "HOME": str(self._folder)}
        done = subprocess.run(argv, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def set_rules(self, namespace, rules, denied):
        """Changes the chart's role. The API server checks a cached copy, so this waits until that denies."""
        path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/roles/prefixroute"
        role = self.call("GET", path)
        self.call("PUT", path, role | {"rules": rules(role["rules"])})
        asked = {"namespace": namespace, "verb": "list", **denied}
        review = {
            "spec": {"user": f"system:serviceaccount:{namespace}:prefixroute", "resourceAttributes": asked}
        }
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        wait_until(lambda: not self.call("POST", reviews, review)["status"]["allowed"])

    def token(self, namespace, account="prefixroute"):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    def kubeconfig(self, user, namespace=None):
        server = {"server": f"https://{API_HOST}:{API_PORT}", "certificate-authority": str(self.ca_path)}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u", "namespace": namespace}}],
            "clusters": [{"name": "c", "cluster": server}],
            "users": [{"name": "u", "user": user}],
        }
        path = self._folder / f"kubeconfig-{next(self._numbers)}"
        path.write_text(yaml.safe_dump(config))
        return path

    def expire_watches(self):
        """Drops etcd's history. With --watch-cache=false, no watch can then be resumed."""
        self.new_namespace()
        self.new_namespace()
        revision = self.call("GET", "/api/v1/namespaces")["metadata"]["resourceVersion"]
        fetch(f"{_ETCD}/v3/kv/compaction", {"revision": revision, "physical": True})

    def _answers(self, path):
        with suppress(OSError):
            return bool(self.call("GET", path))
        return False
