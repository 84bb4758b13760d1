"""Which model a name stands for, and which holders may serve it. Rebuilt whenever the fleet changes."""

from collections.abc import Iterable, Mapping

from extproc.fleet.endpoint import Endpoint, Health
from scorer import Candidates, Reason, Unscorable
from scorer.prompts import Model


class Catalog:
    def __init__(self, configured: Mapping[str, Model], endpoints: Iterable[Endpoint]) -> None:
        self._endpoints = list(endpoints)
        self._meanings: dict[str | None, tuple[Model, str | None]] = {
            name: (model, None) for name, model in configured.items()
        }
        models = set(configured.values())
        self._has_one_model = len(models) == 1
        if self._has_one_model:
            self._meanings[None] = (models.pop(), None)
        self._listed_by: dict[str | None, list[Endpoint]] = {}
        for endpoint in self._endpoints:
            for name in endpoint.names or ():
                self._listed_by.setdefault(name.id, []).append(endpoint)
                if endpoint.model:
                    self._meanings.setdefault(name.id, (endpoint.model, name.id if name.parent else None))
        self._candidates: dict[str | None, Candidates] = {}
        self.endpoint_of = {holder: endpoint for endpoint in self._endpoints for holder in endpoint.holders}

    def knows(self, name: str | None) -> bool:
        return name in self._meanings or name in self._listed_by

    def meaning(self, name: str | None) -> tuple[Model, str | None]:
        """The base model and the adapter. Safe to call from any thread."""
        try:
            return self._meanings[name]
        except KeyError:
            raise Unscorable(Reason.UNKNOWN_MODEL, f"no entry under `models:` is for {name!r:.200}") from None

    def candidates(self, name: str | None, subset: frozenset[str] | None = None) -> Candidates:
        """May be empty. A name that nobody knows may go anywhere, so that an engine answers for itself."""
        if not self.knows(name):
            name = ""
        if subset is not None:
            return _usable([each for each in self._serving(name) if _is_in(each, subset)])
        if name not in self._candidates:
            self._candidates[name] = _usable(self._serving(name))
        return self._candidates[name]

    def _serving(self, name: str | None) -> list[Endpoint]:
        if not self.knows(name):
            return self._endpoints
        listed = self._listed_by.get(name, [])
        model, adapter = self._meanings.get(name, (None, None))
        unheard = [endpoint for endpoint in self._endpoints if endpoint.names is None]
        if listed:
            return listed + unheard if self._has_one_model and model and not adapter else listed
        return [endpoint for endpoint in self._endpoints if endpoint.model is model or endpoint.names is None]


def _is_in(endpoint: Endpoint, subset: frozenset[str]) -> bool:
    return endpoint.target in subset or endpoint.address in subset


def _usable(endpoints: list[Endpoint]) -> Candidates:
    open_ones = [endpoint for endpoint in endpoints if not endpoint.spec.drain]
    chosen = [each for each in open_ones if each.health is Health.UP] or [
        each for each in open_ones if each.health is Health.SILENT
    ]
    return Candidates(holder for endpoint in chosen for holder in endpoint.holders)
