"""What each model name stands for, and which endpoints list it. It is rebuilt whenever the fleet changes."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from extproc.config.schema import ANY_NAME, EngineKind, Rewrites
from extproc.engines.adapter import ServedName
from extproc.fleet.endpoint import Endpoint, Version
from scorer import Reason, Unscorable
from scorer.prompts import Model


class Readers(NamedTuple):
    """The engines of a version that make the same token ids of a body."""

    kind: EngineKind
    max_model_len: int | None = None


class Catalog:
    def __init__(
        self,
        configured: Mapping[str, Model],
        endpoints: Iterable[Endpoint],
        adapters: Mapping[str, tuple[Model, str]],
        rewrites: Rewrites,
    ) -> None:
        """`adapters` has the meaning of each adapter's name seen so far, also if no endpoint lists it now."""
        self.endpoints = list(endpoints)
        self.rewrites = rewrites
        self._meanings: dict[str | None, tuple[Model, str | None]] = {
            name: (model, None) for name, model in configured.items()
        }
        models = set(configured.values())
        self._has_one_model = len(models) == 1
        if self._has_one_model:
            self._meanings[None] = (models.pop(), None)
        self._listed_by: dict[str | None, set[Endpoint]] = {}
        for endpoint in self.endpoints:
            for name in endpoint.names or ():
                asked_as = endpoint.engine.request_name(name)
                self._listed_by.setdefault(asked_as, set()).add(endpoint)
                if endpoint.model:
                    self._meanings.setdefault(asked_as, (endpoint.model, name.id if name.parent else None))
        for asked_as, meaning in adapters.items():
            self._meanings.setdefault(asked_as, meaning)
        served = {each.model or each.base_name for each in self.endpoints if each.names}
        # An engine that checks no name would answer vLLM's name for an adapter with its base model.
        has_bare_adapter = any(name == adapter for name, (_, adapter) in self._meanings.items() if adapter)
        # It would do the same for a name that is rewritten to an adapter, while we are down.
        targets = {self._meanings.get(target) for each in rewrites.values() for target in each}
        has_other_target = bool(targets - {self._meanings.get(None)})
        has_several_bases = len(set(configured.values())) > 1 or len(served) > 1
        self._has_several_models = has_several_bases or has_bare_adapter or has_other_target
        self.needs_picks = any(map(self.may_answer_for_another, self.endpoints))
        """Whether some engine must get only requests whose model we have read."""
        self.has_weights = len({endpoint.spec.weight for endpoint in self.endpoints}) > 1
        self.endpoint_of = {holder: endpoint for endpoint in self.endpoints for holder in endpoint.holders}
        engines = {each.engine.kind: each.engine for each in self.endpoints if each.names is not None}
        self.only_engine = next(iter(engines.values())) if len(engines) == 1 else None
        """One endpoint's adapter, if all that have answered are of one kind."""
        self._versions: dict[str | None, dict[str, Version]] = {}
        self.weights = defaultdict[str | None, float](float)
        """For each version's label, the total weight of its ranks that take new conversations."""
        self._readers: dict[tuple[str | None, bool], dict[Readers, int]] = {}
        for holder, endpoint in sorted(self.endpoint_of.items(), key=lambda each: each[1].context_tokens):
            length = endpoint.context_tokens if endpoint.context_tokens < sys.maxsize else None
            label, spec = endpoint.version.label if endpoint.version else None, endpoint.spec
            self.weights[label] += spec.weight * (
                endpoint.is_up and not spec.drain and spec.role != "prefill"
            )
            for by_length in (False, True):
                masks = self._readers.setdefault((label, by_length), {})
                readers = Readers(endpoint.engine.kind, length if by_length else None)
                masks[readers] = masks.get(readers, 0) | 1 << holder.slot

    def readers_of(self, label: str, by_length: bool = False) -> Mapping[Readers, int]:
        """Gives each group a bit mask of its holders' slots. The group with the shortest context is first."""
        return self._readers.get((label, by_length), {})

    def versions_of(self, name: str | None) -> Mapping[str, Version]:
        """Those of the engines that could serve the name, by label. Any thread may call it."""
        if name not in self._versions and name in self._meanings:
            versions = (each.version for each in self.endpoints if self.could_serve(each, name))
            self._versions[name] = {each.label: each for each in versions if each}
        return self._versions.get(name, {})

    def targets_of(self, name: str | None) -> Mapping[str, float]:
        """The weights of the models that the name is rewritten to. It is empty if the name stays."""
        return self.rewrites.get(name, self.rewrites.get(ANY_NAME, {})) if name and self.rewrites else {}

    def has_choice(self, name: str | None) -> bool:
        """Whether a target or a version must be chosen before a request can be tokenized."""
        return bool(self.targets_of(name)) or len(self.versions_of(name)) > 1

    def unserved_targets(self) -> list[str]:
        """Describes each target that has a weight, and that no engine lists."""
        return [
            f"{name} is rewritten to {target}, which no endpoint lists"
            for name, weights in self.rewrites.items()
            for target, weight in weights.items()
            if weight and not any(self.lists(each, target) for each in self.endpoints)
        ]

    def knows(self, name: str | None) -> bool:
        return name in self._meanings or name in self._listed_by

    def meaning(self, name: str | None) -> tuple[Model, str | None]:
        """Returns the base model and the LoRA adapter. Any thread may call it."""
        try:
            return self._meanings[name]
        except KeyError:
            raise Unscorable(Reason.UNKNOWN_MODEL, f"no entry under `models:` is for {name!r:.200}") from None

    def could_serve(self, endpoint: Endpoint, name: str | None) -> bool:
        """A name that nobody knows may go anywhere, so that an engine gives the client its own answer."""
        if not self.knows(name) or endpoint in self._listed_by.get(name, ()):
            return True
        model, _ = self._meanings.get(name, (None, None))
        return model is not None and (endpoint.model is model or endpoint.names is None)

    def may_answer_for_another(self, endpoint: Endpoint) -> bool:
        """Whether it could answer a request that is meant for another of the pool's models."""
        return self._has_several_models and not endpoint.checks_model

    def surely_serves(self, endpoint: Endpoint, name: str | None) -> bool:
        model, adapter = self._meanings.get(name, (None, None))
        is_its_base = model is not None and endpoint.model is model and adapter is None
        return is_its_base or endpoint in self._listed_by.get(name, ())

    def lists(self, endpoint: Endpoint, name: str | None) -> bool:
        """An endpoint that has given no list is taken to list the pool's base model, if there is only one."""
        if endpoint.names is not None:
            return name is None or endpoint in self._listed_by.get(name, ())
        model, adapter = self._meanings.get(name, (None, None))
        return self._has_one_model and model is not None and adapter is None


def model_of(names: list[ServedName], configured: Mapping[str, Model]) -> Model | None:
    """Finds the configured model that an engine serves, by a served name or else by the weights' name.

    A new version may be served under an older one's name too, so of several entries the last one counts.
    """
    bases = [name for name in names if name.parent is None]
    for known in ({name.id for name in bases}, {name.root for name in bases}):
        if model := next((configured[name] for name in reversed(list(configured)) if name in known), None):
            return model
    roots = {name.root for name in bases if name.root}
    return next((model for model in configured.values() if model.settings.tokenizer in roots), None)
