"""The chart's objects and the watch alone, against a real API server."""

import asyncio
import logging
import os
import signal
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from extproc.config.schema import KubernetesConfig
from extproc.discovery.kubernetes import api
from extproc.discovery.kubernetes.watch import open_watch
from extproc.errors import ConfigError
from tests import waiting
from tests.kubernetes.cluster import running_cluster
from tests.kubernetes.sources import Pool, Slices
from tests.kubernetes.values import EVERYTHING, MODES
from tests.tools import ROOT

A, B, C = (f"192.0.2.{number}" for number in (10, 12, 14))


@pytest.fixture(scope="module")
def cluster():
    with running_cluster("--watch-cache=false") as cluster:
        yield cluster


@pytest.fixture
def install(cluster, monkeypatch, tmp_path):
    """Installs the chart for a source, and gives this process the chart's service account."""

    def install(kind, **values):
        source = kind(cluster, cluster.new_namespace())
        cluster.install_chart(source.namespace, {"engines": source.values, **values})
        (tmp_path / "token").write_text(cluster.token(source.namespace))
        config = cluster.kubeconfig({"tokenFile": str(tmp_path / "token")}, source.namespace)
        monkeypatch.setenv("KUBECONFIG", str(config))
        return source

    return install


until = partial(waiting.until, seconds=60)


@asynccontextmanager
async def watching(needs_roles=False, **settings):
    lists, errors, rewrites = [], [], []
    config = KubernetesConfig(**settings)
    job = await open_watch(config, lists.append, lambda: errors.append(1), needs_roles, rewrites.append)

    async def reaches(*addresses):
        wanted = {each if ":" in each else f"{each}:8000" for each in addresses}
        await until(lambda: lists and {pod.address for pod in lists[-1]} == wanted)

    task = asyncio.create_task(job)
    try:
        yield SimpleNamespace(lists=lists, errors=errors, rewrites=rewrites, reaches=reaches)
    finally:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


@pytest.mark.parametrize("mode", MODES)
def test_the_whole_chart_applies_and_its_pod_passes_the_restricted_standard(cluster, mode):
    namespace = cluster.new_namespace(**{"pod-security.kubernetes.io/enforce": "restricted"})
    cluster.install_chart(namespace, EVERYTHING | MODES[mode])
    deployment = cluster.call("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments/prefixroute")
    pod = deployment["spec"]["template"]
    pod["metadata"]["name"] = "router"
    assert cluster.call("POST", f"/api/v1/namespaces/{namespace}/pods", pod)["status"]["phase"] == "Pending"


def test_an_existing_pool_that_fails_open_is_refused_if_that_could_give_a_wrong_answer(cluster):
    pool = Pool(cluster, cluster.new_namespace())
    values = {"gateway": {"provider": "istio"}, "engines": pool.values}
    two_models = values | {"config": {"models": ["a", "b"]}}
    cluster.install_chart(pool.namespace, two_models)
    pool.select("vllm", failureMode="FailOpen")
    cluster.install_chart(pool.namespace, values)
    with pytest.raises(AssertionError, match="failureMode: FailClose in the InferencePool vllm"):
        cluster.install_chart(pool.namespace, two_models)


def test_the_example_engines_apply(cluster):
    namespace = cluster.new_namespace()
    cluster.apply(namespace, ROOT / "deploy/engines")
    assert cluster.call("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments/vllm")["spec"]["replicas"]


async def test_a_pools_selector_and_ports_are_followed(cluster, install, caplog):
    pool = install(Pool)
    pool.add(A)
    pool.add(B, app="other")
    cluster.call("DELETE", pool.path)
    async with watching(inference_pool="vllm") as watch:
        await until(lambda: "the InferencePool is missing" in caplog.text)
        assert not watch.lists
        pool.select("vllm")
        await watch.reaches(A)
        pool.select("other")
        await watch.reaches(B)
        pool.select("other", ports=(8001, 8002))
        await watch.reaches(f"{B}:8001", f"{B}:8002")
        assert all(watch.lists)
        cluster.call("DELETE", pool.path)
        await watch.reaches()
    assert not watch.errors


async def test_rewrites_are_followed_once_the_cluster_has_their_resource(cluster, install, monkeypatch):
    monkeypatch.setattr(api, "_ABSENT_PAUSE_SECONDS", 0.2)
    pool = install(Pool)
    pool.add(A)
    path = f"/apis/llm-d.ai/v1alpha2/namespaces/{pool.namespace}/inferencemodelrewrites/canary"

    def apply(weight):
        targets = [{"modelRewrite": "v1", "weight": 9}, {"modelRewrite": "v2", "weight": weight}]
        spec = {
            "poolRef": {"name": "vllm"},
            "rules": [{"matches": [{"model": {"value": "chat"}}], "targets": targets}],
        }
        head = {"apiVersion": "llm-d.ai/v1alpha2", "kind": "InferenceModelRewrite"}
        with suppress(OSError):  # A new kind takes a moment to be served.
            return cluster.call("PATCH", path, head | {"metadata": {"name": "canary"}, "spec": spec})

    async with watching(inference_pool="vllm") as watch:
        await watch.reaches(A)
        assert (watch.rewrites[-1], watch.errors) == ({}, [])
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": "llm-d.ai",
            "scope": "Namespaced",
            "names": {"kind": "InferenceModelRewrite", "plural": "inferencemodelrewrites"},
            "versions": [{"name": "v1alpha2", "served": True, "storage": True, "schema": schema}],
        }
        crd = {"metadata": {"name": "inferencemodelrewrites.llm-d.ai"}, "spec": spec}
        cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)
        for weight in (1, 5):
            await until(partial(apply, weight))
            await until(lambda weight=weight: watch.rewrites[-1] == {"chat": {"v1": 9, "v2": weight}})
        cluster.call("DELETE", path)
        await until(lambda: watch.rewrites[-1] == {})


async def test_a_role_that_predates_rewrites_still_gives_the_pods(cluster, install, caplog):
    pool = install(Pool)
    pool.add(A)
    cluster.set_rules(
        pool.namespace,
        lambda rules: [each for each in rules if each["resources"] != ["inferencemodelrewrites"]],
        denied={"group": "llm-d.ai", "resource": "inferencemodelrewrites"},
    )
    async with watching(inference_pool="vllm") as watch:
        await watch.reaches(A)
    assert not watch.errors
    assert "inferencemodelrewrites are not read" in caplog.text


async def test_a_services_pod_is_listed_once_its_role_is_known(cluster, install):
    slices = install(Slices, config={"models": ["tiny"], "disaggregation": "direct"})
    metadata = {"name": "prefiller", "labels": {"llm-d.ai/role": "prefill"}}
    pod = {"metadata": metadata, "spec": {"containers": [{"name": "vllm", "image": "vllm"}]}}
    created = cluster.call("POST", f"/api/v1/namespaces/{slices.namespace}/pods", pod)
    slices.add(A, created["metadata"]["uid"])
    slices.add(B)
    async with watching(needs_roles=True, service="vllm", port="api") as watch:
        await watch.reaches(A)
    assert [[pod.role for pod in pods] for pods in watch.lists] == [["prefill"]]


async def test_a_list_of_many_pages_is_published_whole(install, monkeypatch):
    monkeypatch.setattr(api, "_PAGE_SIZE", 2)
    slices = install(Slices)
    ips = [f"192.0.2.{number}" for number in range(10, 20)]
    for ip in ips:
        slices.add(ip)
    async with watching(service="vllm", port="api") as watch:
        await watch.reaches(*ips)
    assert len(watch.lists) == 1


async def test_the_watch_outlives_expiry_silence_and_a_rotated_token(
    cluster, install, monkeypatch, caplog, tmp_path
):
    monkeypatch.setattr(api, "_WATCH_SECONDS", 1)
    slices = install(Slices)
    slices.add(A)
    caplog.set_level(logging.INFO, "prefixroute")

    def last_cause():
        return [each for each in caplog.records if each.levelno >= logging.WARNING][-1].fields["cause"]

    async def recovers_to(*addresses):
        await watch.reaches(*addresses)
        # A failure before this would be part of the last outage, which is logged once.
        await until(lambda: caplog.messages[-1] == "the Kubernetes watch is back")

    async with watching(service="vllm", port="api") as watch:
        await watch.reaches(A)

        cluster.expire_watches()
        await until(lambda: watch.errors)
        assert last_cause().startswith("410 ")
        slices.add(B)
        await recovers_to(A, B)

        account = f"/api/v1/namespaces/{slices.namespace}/serviceaccounts"
        cluster.call("DELETE", f"{account}/prefixroute")
        cluster.call("POST", account, {"metadata": {"name": "prefixroute"}})
        (tmp_path / "token").write_text(cluster.token(slices.namespace))
        await until(lambda: last_cause().startswith("401 "))
        slices.add(C)
        await recovers_to(A, B, C)

        monkeypatch.setattr(api, "_ANSWER_SECONDS", 2)
        cluster.api.send(signal.SIGSTOP)
        try:
            await until(lambda: last_cause() == "TimeoutError")
        finally:
            cluster.api.send(signal.SIGCONT)
        slices.remove(C)
        await recovers_to(A, B)
    assert [len(each) for each in watch.lists] == [1, 2, 3, 2]


async def test_an_api_server_that_is_down_at_the_start_is_waited_for(install, monkeypatch, tmp_path):
    install(Slices).add(A)
    working = Path(os.environ["KUBECONFIG"])
    config = tmp_path / "config"
    config.write_text(working.read_text().replace(":6443", ":6444"))
    monkeypatch.setenv("KUBECONFIG", str(config))
    async with watching(service="vllm", port="api") as watch:
        await until(lambda: len(watch.errors) > 1)
        assert not watch.lists
        config.write_text(working.read_text())
        await watch.reaches(A)


async def test_what_waiting_will_not_cure_stops_the_start(cluster, install, monkeypatch, tmp_path):
    async def refusal(**settings):
        with pytest.raises(ConfigError) as caught:
            await open_watch(KubernetesConfig(**settings), print, print)
        return str(caught.value)

    namespace = install(Pool).namespace
    assert f"list and watch endpointslices in namespace {namespace}" in await refusal(service="vllm")
    assert "list and watch inferencepools" in await refusal(inference_pool="another")
    assert "in namespace default" in await refusal(inference_pool="vllm", namespace="default")

    only_lists = [{"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list"]}]
    cluster.set_rules(namespace, lambda _: only_lists, denied={"resource": "pods"})
    assert "list and watch endpointslices" in await refusal(service="vllm")

    config = cluster.kubeconfig({"token": "wrong"})
    monkeypatch.setenv("KUBECONFIG", str(config))
    assert "renew the credentials" in await refusal(service="vllm")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.crt")
    config.write_text(config.read_text().replace(str(cluster.ca_path), str(tmp_path / "other.crt")))
    assert "address and CA" in await refusal(service="vllm")
    config.write_text("token: [secret")
    assert "set KUBECONFIG" in (message := await refusal(service="vllm")) and "secret" not in message
    config.unlink()
    assert "does not exist" in await refusal(service="vllm")
