"""Reads one body as each kind of engine in the pool will. It is the only place that parses a request."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import msgspec

from extproc.config.schema import EngineKind
from extproc.fleet.catalog import Catalog
from extproc.pipeline.body import Changes, members
from extproc.pipeline.request import Refused
from extproc.pipeline.screening import Screening
from scorer import Reason, Request, Unscorable
from scorer.estimates.leading import conversation_in, conversation_of
from scorer.prompts import Api, Body, parse_body

# An engine would answer such a request with an error.
REFUSALS = (Reason.BAD_REQUEST, Reason.UNKNOWN_PATH)
_SKIMMED = frozenset(("model", "priority", "previous_response_id"))
_MAX_SKIMMED_BYTES = 4096
_NO_ENDPOINTS: Mapping[EngineKind, int] = {"vllm": 0}
KINDS_WITHOUT: Mapping[Api | None, frozenset[EngineKind]] = {
    Api.GENERATE: frozenset({"vllm", "other"}),
    Api.TOKENS: frozenset({"sglang", "other"}),
}
"""The kinds of engine that lack a route. This holds also where the body could not be read."""


class Skim(NamedTuple):
    """What routing needs of any body, also of one that cannot be scored."""

    values: Mapping[str, object] = MappingProxyType({})
    conversation: int | None = None
    edits: Changes = MappingProxyType({})
    refusal: Refused | None = None


def skim(raw: bytes, body: Body | None, screening: Screening) -> Skim:
    """A body that was not parsed is only cut into its members, which is far cheaper."""
    fields = body.fields if body else {}
    if fields and screening.watched.isdisjoint(fields):
        return Skim(fields, conversation_of(fields))
    found = members(raw, screening.watched | _SKIMMED)
    values = dict(fields)
    unparsed = {} if fields else found or {}
    for name in _SKIMMED & unparsed.keys():
        with suppress(ValueError, msgspec.DecodeError):
            values[name] = msgspec.json.decode(
                memoryview(unparsed[name])[:_MAX_SKIMMED_BYTES], type=str | int
            )
    conversation = conversation_of(fields) if fields else conversation_in(unparsed)
    try:
        return Skim(values, conversation, screening.edits(raw, found))
    except Refused as refused:
        return Skim(values, conversation, refusal=refused.with_traceback(None))


@dataclass(slots=True, eq=False)
class BodyReading:
    """Keeps what one attempt found out for the next. Only one thread at a time may use it."""

    path: str
    raw: bytes
    catalog: Catalog
    screening: Screening
    body: Body | None = None
    skimmed: Skim | None = None
    ask_engines: list[EngineKind] = field(default_factory=list)
    """The kinds whose token ids only an engine can give."""
    by_kind: dict[EngineKind, Request | Unscorable] = field(default_factory=dict)
    _masks: Mapping[EngineKind, int] = field(default_factory=dict)

    def parsed(self) -> Body:
        if self.body is None:
            body = parse_body(self.path, self.raw)
            self.skimmed = skim(self.raw, body, self.screening)
            # The engine will not see these, so they must not shape our token ids.
            for name in self.skimmed.edits.keys() & {"kv_transfer_params"}:
                body.fields.pop(name, None)
            self.body = body
        return self.body

    @property
    def is_done_here(self) -> bool:
        """Whether all that is left is for engines to do."""
        return 0 < len(self._masks) == len(self.by_kind) + len(self.ask_engines)

    def read(self, keep_going: Callable[[], bool], in_pool: bool) -> None:
        """A body that brings its own template is left for the pool."""
        body = self.parsed()
        base, adapter = self.catalog.meaning(body.model)
        self._masks = self.catalog.kinds_of(base) or _NO_ENDPOINTS
        for kind in self._masks:
            if kind in self.by_kind or kind in self.ask_engines:
                continue
            model = base.for_engine(kind)
            if model.needs_engine(body):
                self.ask_engines.append(kind)
            elif in_pool or not body.brings_template:
                try:
                    self.by_kind[kind] = model.read(body, adapter, keep_going)
                except Unscorable as error:
                    self.failed(kind, error)

    def failed(self, kind: EngineKind, error: Unscorable) -> None:
        if error.reason is Reason.DEADLINE:
            raise error
        # A copy has no traceback, which would keep the body alive until the collector runs.
        self.by_kind[kind] = Unscorable(error.reason, str(error))

    def request(self) -> Request:
        """One kind's request, with the others as its `readings`. Raises `Unscorable` if no kind has one."""
        for kind, request in self.by_kind.items():
            if isinstance(request, Request):
                if len(self.by_kind) > 1:
                    request.readings = tuple(
                        (self._masks[other], each if isinstance(each, Request) else None)
                        for other, each in self.by_kind.items()
                        if other != kind
                    )
                return request
        problems = self.problems().values()
        problem = min(problems, key=lambda each: each.reason in REFUSALS)
        raise Unscorable(problem.reason, str(problem))

    def problems(self) -> dict[EngineKind, Unscorable]:
        return {kind: each for kind, each in self.by_kind.items() if isinstance(each, Unscorable)}
