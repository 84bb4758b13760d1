import pytest

from extproc.config.schema import Config
from extproc.discovery.endpoint_set import EndpointSet, Pod
from extproc.discovery.kubernetes.objects import InferencePool, PodObject, pods_of_pool, with_roles
from tests.kubernetes.test_objects import decode

LABELS = {"prefill": "prefill", "encode-prefill": "prefill", "decode": "decode", "prefill-decode": "both"}


def pod_object(uid, label):
    metadata = {"name": uid, "uid": uid, "labels": {"llm-d.ai/role": label} if label else {}}
    return decode(PodObject, metadata=metadata, status={"podIPs": [{"ip": "192.0.2.1"}]})


@pytest.mark.parametrize(("label", "role"), [*LABELS.items(), (None, None)])
def test_the_label_gives_the_role(label, role):
    pool = decode(
        InferencePool, spec={"selector": {"matchLabels": {"app": "x"}}, "targetPorts": [{"number": 8000}]}
    )
    objects = [pod_object("a", label)]
    assert [pod.role for pod in pods_of_pool(pool, objects)] == [role]
    assert [pod.role for pod in with_roles([Pod("192.0.2.1:8000", "a", True)], objects)] == [role]


def test_an_encoder_and_a_pod_whose_labels_have_not_come_are_left_out():
    pods = [Pod(f"192.0.2.{number}:8000", uid, True) for number, uid in enumerate(["encoder", "new", ""])]
    assert with_roles(pods, [pod_object("encoder", "encode")]) == pods[2:]


@pytest.mark.parametrize(("mode", "unlabelled"), [("sidecar", "decode"), (None, "both")])
async def test_a_prefill_pod_keeps_its_role_with_or_without_disaggregation(mode, unlabelled):
    discovery, specs = {"kubernetes": {"service": "vllm"}}, []
    config = Config.model_validate({"models": "tiny", "discovery": discovery, "disaggregation": mode})
    pods = [Pod("192.0.2.1:8000", "a", True, role="prefill"), Pod("192.0.2.2:8000", "b", True)]
    endpoint_set = EndpointSet(config, specs.extend)
    endpoint_set.set_pods(pods)
    await endpoint_set.refresh()
    assert [spec.role for spec in specs] == ["prefill", unlabelled]
