"""Other rules for when to split. All use our picks and our queue, so that only the rule differs."""

from fleetsim.simulate.policy import Policy
from fleetsim.simulate.production import Production
from scorer.decision import Decision
from scorer.queue.placement import new_tokens
from scorer.split import SplitCosts, Splitter


class _Always(Splitter):
    def pays(self, decode: Decision, costs: SplitCosts) -> bool:
        return True


class _Never(Splitter):
    def pays(self, decode: Decision, costs: SplitCosts) -> bool:
        return False


class _LlmDThreshold(Splitter):
    """llm-d's shipped configs split from 16 uncached tokens. This is its README's 512, since 16 is nearly
    the same as always."""

    def pays(self, decode: Decision, costs: SplitCosts) -> bool:
        return new_tokens(decode) >= 512


class _DynamoConditional(Splitter):
    """Dynamo's `--router-conditional-disagg`. Without that flag it always splits."""

    def pays(self, decode: Decision, costs: SplitCosts) -> bool:
        new = new_tokens(decode)
        return new >= 2048 or new >= 0.7 * decode.prompt_tokens


class AlwaysSplit(Production):
    splitter = _Always


class NeverSplit(Production):
    """It leaves the prefill engines idle. For a fleet with no roles, simulate none."""

    splitter = _Never


class LlmDSplit(Production):
    splitter = _LlmDThreshold


class DynamoSplit(Production):
    splitter = _DynamoConditional


SPLIT_POLICIES: dict[str, type[Policy]] = {
    "default": Production,
    "always-split": AlwaysSplit,
    "never-split": NeverSplit,
    "llm-d-split": LlmDSplit,
    "dynamo-split": DynamoSplit,
}
