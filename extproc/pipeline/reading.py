"""Reads one body as each kind of engine of its version will. It is the only place that parses a request."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import NamedTuple

import msgspec

from extproc.config.schema import EngineKind
from extproc.engines.body import Changes, members
from extproc.engines.kinds import DEFAULT_KIND
from extproc.fleet.catalog import Catalog, Readers
from extproc.pipeline.request import Choice, Refused
from extproc.pipeline.screening import Screening
from scorer import Reason, Request, Unscorable
from scorer.estimates.leading import conversation_of, leading_fields
from scorer.prompts import Body, parse_body

# An engine would answer such a request with an error.
REFUSALS = (Reason.BAD_REQUEST, Reason.UNKNOWN_PATH)
_SKIMMED = frozenset(("model", "priority", "previous_response_id"))
_MAX_SKIMMED_BYTES = 4096
_NO_ENDPOINTS = {Readers(DEFAULT_KIND): 0}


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
    unparsed = {} if fields else found or {}
    values = {**fields, **leading_fields(unparsed)}
    for name in _SKIMMED & unparsed.keys():
        with suppress(ValueError, msgspec.DecodeError):
            values[name] = msgspec.json.decode(
                memoryview(unparsed[name])[:_MAX_SKIMMED_BYTES], type=str | int
            )
    conversation = conversation_of(values)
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
    choice: Choice | None = None
    ask_engines: list[Readers] = field(default_factory=list)
    """Those whose token ids only an engine can give."""
    by_readers: dict[Readers, Request | Unscorable] = field(default_factory=dict)
    masks: Mapping[Readers, int] = field(default_factory=dict)
    other_versions: int = 0
    """A mask of the holders for which the body is not read."""

    def parsed(self) -> Body:
        if self.body is None:
            body = parse_body(self.path, self.raw)
            self.skimmed = skim(self.raw, body, self.screening)
            # The engine will not see these, so they must not shape our token ids.
            for name in self.skimmed.edits.keys() & {"kv_transfer_params"}:
                body.fields.pop(name, None)
            self.body = body
        return self.body

    def body_for(self, readers: Readers) -> Body:
        body = replace(self.parsed(), model=self.choice.target) if self.choice else self.parsed()
        return replace(body, max_model_len=readers.max_model_len) if readers.max_model_len else body

    @property
    def is_done_here(self) -> bool:
        """Whether all that is left is for engines to do."""
        return 0 < len(self.masks) == len(self.by_readers) + len(self.ask_engines)

    def read(self, keep_going: Callable[[], bool], in_pool: bool) -> None:
        """A body that brings its own template is left for the pool."""
        body, catalog, choice = self.parsed(), self.catalog, self.choice
        if not choice and catalog.has_choice(body.model):
            raise Unscorable(Reason.UNKNOWN_MODEL, "its version has yet to be chosen")
        name = choice.target if choice else body.model
        (base, adapter), versions = catalog.meaning(name), catalog.versions_of(name)
        label, base = (
            choice.version if choice and choice.version else next(iter(versions.values()), ("", base))
        )
        self.masks = catalog.readers_of(label, body.cuts_to_context) or _NO_ENDPOINTS
        self.other_versions = sum(
            [sum(catalog.readers_of(each).values()) for each in versions if each != label]
        )
        for readers in self.masks:
            if readers in self.by_readers or readers in self.ask_engines:
                continue
            model = base.for_engine(readers.kind)
            if model.needs_engine(body):
                self.ask_engines.append(readers)
            elif in_pool or not body.brings_template:
                try:
                    self.by_readers[readers] = model.read(self.body_for(readers), adapter, keep_going)
                except Unscorable as error:
                    self.failed(readers, error)

    def failed(self, readers: Readers, error: Unscorable) -> None:
        if error.reason is Reason.DEADLINE:
            raise error
        # A copy has no traceback, which would keep the body alive until the collector runs.
        self.by_readers[readers] = Unscorable(error.reason, str(error))

    def request(self) -> Request:
        """One group's request, with the others as its `readings`. Raises `Unscorable` if no group has one."""
        for readers, request in self.by_readers.items():
            if isinstance(request, Request):
                if len(self.by_readers) > 1:
                    request.readings = tuple(
                        (self.masks[other], each if isinstance(each, Request) else None)
                        for other, each in self.by_readers.items()
                        if other != readers
                    )
                if self.other_versions:
                    request.readings += ((self.other_versions, None),)
                return request
        problems = self.problems().values()
        problem = min(problems, key=lambda each: each.reason in REFUSALS)
        raise Unscorable(problem.reason, str(problem))

    def problems(self) -> dict[EngineKind, Unscorable]:
        return {
            readers.kind: each for readers, each in self.by_readers.items() if isinstance(each, Unscorable)
        }
