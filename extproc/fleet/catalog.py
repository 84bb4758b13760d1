"""What each model name stands for, and which endpoints list it. It is rebuilt whenever the fleet changes."""

import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from extproc.config.schema import EngineKind
from extproc.engines.adapter import ServedName
from extproc.fleet.endpoint import Endpoint
from scorer import Reason, Unscorable
from scorer.prompts import Model


class Readers(NamedTuple):
    """The engines of a model that make the same token ids of a body."""

    kind: EngineKind
    max_model_len: int | None = None


class Catalog:
    def __init__(
        self,
        configured: Mapping[str, Model],
        endpoints: Iterable[Endpoint],
        adapters: Mapping[str, tuple[Model, str]],
    ) -> None:
        """`adapters` has the meaning of each adapter's name seen so far, also if no endpoint lists it now."""
        self.endpoints = list(endpoints)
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
        self._has_several_models = len(set(configured.values())) > 1 or len(served) > 1 or has_bare_adapter
        self.needs_picks = any(map(self.may_answer_for_another, self.endpoints))
        """Whether some engine must get only requests whose model we have read."""
        self.has_weights = len({endpoint.spec.weight for endpoint in self.endpoints}) > 1
        self.endpoint_of = {holder: endpoint for endpoint in self.endpoints for holder in endpoint.holders}
        engines = {each.engine.kind: each.engine for each in self.endpoints if each.names is not None}
        self.only_engine = next(iter(engines.values())) if len(engines) == 1 else None
        """One endpoint's adapter, if all that have answered are of one kind."""
        self._readers: dict[tuple[Model | None, bool], dict[Readers, int]] = {}
        for holder, endpoint in sorted(self.endpoint_of.items(), key=lambda each: each[1].context_tokens):
            length = endpoint.context_tokens if endpoint.context_tokens < sys.maxsize else None
            for by_length in (False, True):
                masks = self._readers.setdefault((endpoint.model, by_length), {})
                readers = Readers(endpoint.engine.kind, length if by_length else None)
                masks[readers] = masks.get(readers, 0) | 1 << holder.slot

    def readers_of(self, model: Model, by_length: bool) -> Mapping[Readers, int]:
        """Gives each group a bit mask of its holders' slots. The group with the shortest context is first."""
        return self._readers.get((model, by_length), {})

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
    """Finds the configured model that an engine serves, by a served name or else by the weights' name."""
    bases = [name for name in names if name.parent is None]
    for known in [name.id for name in bases] + [name.root for name in bases if name.root]:
        if known in configured:
            return configured[known]
    roots = {name.root for name in bases if name.root}
    return next((model for model in configured.values() if model.settings.tokenizer in roots), None)
