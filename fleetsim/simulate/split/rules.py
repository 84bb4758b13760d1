"""Other rules for when to split. All use our picks and our queue, so that only the rule differs."""

from fleetsim.simulate.policy import Policy
from fleetsim.simulate.production import Production
from scorer.decision import Decision
from scorer.split_costs import SplitCosts


class AlwaysSplit(Production):
    @staticmethod
    def splits(decode: Decision, costs: SplitCosts) -> bool:
        return True


class NeverSplit(Production):
    """It leaves the prefill engines idle. For a fleet with no roles, simulate none."""

    @staticmethod
    def splits(decode: Decision, costs: SplitCosts) -> bool:
        return False


class LlmDSplit(Production):
    """llm-d's shipped configs split from 16 uncached tokens. This is its README's 512, since 16 is nearly
    the same as always."""

    @staticmethod
    def splits(decode: Decision, costs: SplitCosts) -> bool:
        return decode.new_tokens >= 512


class DynamoSplit(Production):
    """Dynamo's `--router-conditional-disagg`. Without that flag it always splits."""

    @staticmethod
    def splits(decode: Decision, costs: SplitCosts) -> bool:
        return decode.new_tokens >= 2048 or decode.new_tokens >= 0.7 * decode.prompt_tokens


SPLIT_POLICIES: dict[str, type[Policy]] = {
    "default": Production,
    "always-split": AlwaysSplit,
    "never-split": NeverSplit,
    "llm-d-split": LlmDSplit,
    "dynamo-split": DynamoSplit,
}
