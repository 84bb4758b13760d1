import pytest
import yaml

from tests.deploy.test_helm import LEAST, render, router_config
from tests.tools import ROOT

DIRECT = LEAST | {"config": {"models": ["tiny"], "disaggregation": "direct"}}


@pytest.mark.parametrize(("values", "reads_pods"), [(LEAST, False), (DIRECT, True)])
def test_only_a_pool_with_roles_may_read_the_pods_of_its_service(values, reads_pods, tmp_path):
    objects = render(values)
    assert (router_config(objects, tmp_path).disaggregation == "direct") == reads_pods
    assert any("pods" in rule["resources"] for rule in objects["Role", "prefixroute"]["rules"]) == reads_pods


def test_the_examples_service_has_the_pods_of_both_roles():
    *deployments, service, _ = yaml.safe_load_all(
        (ROOT / "deploy/engines/vllm-disaggregated.yaml").read_text()
    )
    labels = [each["spec"]["template"]["metadata"]["labels"] for each in deployments]
    assert [each["llm-d.ai/role"] for each in labels] == ["prefill", "decode"]
    assert all(service["spec"]["selector"].items() <= each.items() for each in labels)
