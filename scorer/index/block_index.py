"""Which holder has which blocks, learned from the engines' events.

    apply   about a microsecond a block
    match   grows with the runs of the prompt that somebody holds, not with the fleet or the index

Not thread-safe: one event loop owns it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from scorer.events import GPU, Attention, Cleared, Event, Removed, Stored
from scorer.index.holder import Holder
from scorer.index.keys import TOKEN_BYTES, chain, root_key
from scorer.index.segments import OFFSET_BITS, OFFSET_MASK, Path, Runs
from scorer.index.tier_blocks import Holding, Shelf
from scorer.match import Level, Match, slots_of
from scorer.request import Prompt, Request

TIER_WEIGHTS: Mapping[str, float] = {GPU: 1.0, "cpu": 0.5, "storage": 0.25}
MAX_BLOCKS = 20_000_000


class Witness(Protocol):
    """Knows the requests that were sent to a holder, and so more than its events say."""

    def prefix_before(self, holder: Holder, orphan: Stored) -> list[int] | None:
        """The keys from block 0 up to the event's unknown parent, if one request fits."""

    def is_echo(self, holder: Holder, event: Stored) -> bool:
        """Whether the event only repeats blocks that a request reused."""

    def saw(self, holder: Holder, keys: list[int]) -> None: ...


@dataclass(slots=True)
class Applied:
    """Blocks of a batch that took another way than straight into the index."""

    orphaned: int = 0
    inferred: int = 0
    over_cap: int = 0


@dataclass(slots=True)
class _Masks:
    plain: int = 0
    layered: int = 0


class BlockIndex:
    def __init__(self, *, max_blocks: int = MAX_BLOCKS, tier_weights: Mapping[str, float] | None = None):
        self.max_blocks = max_blocks
        self.blocks = 0
        self.holders: list[Holder | None] = []
        """By slot. A slot is reused once its holder is gone."""
        self._tier_weights = {**TIER_WEIGHTS, **(tier_weights or {})}
        self._runs = Runs()
        self._masks: dict[str | None, dict[int, _Masks]] | None = None

    @property
    def runs(self) -> int:
        return len(self._runs)

    def add_holder(self, endpoint: str, model: str | None, rank: int = 0) -> Holder:
        if None not in self.holders:
            self.holders.append(None)
        slot = self.holders.index(None)
        holder = self.holders[slot] = Holder(self._runs, slot, endpoint, rank, model)
        return holder

    def remove_holder(self, holder: Holder) -> None:
        self.clear(holder)
        self.holders[holder.slot] = None

    def set_model(self, holder: Holder, model: str | None) -> None:
        """Events name no model, so blocks may arrive before it is known."""
        if holder.model != model:
            if holder.model is not None:
                self.clear(holder)
            holder.model = model
            self._masks = None

    def clear(self, holder: Holder) -> None:
        self.blocks -= holder.blocks
        holder.forget()
        self._masks = None

    def apply(self, holder: Holder, events: Sequence[Event], witness: Witness | None = None) -> Applied:
        """Applies one batch. Its groups may come in any order."""
        applied = Applied()
        if self.holders[holder.slot] is not holder:
            return applied
        changes: list[Stored | Removed] = []
        for event in events:
            if isinstance(event, Cleared):
                self.clear(holder)
                changes.clear()
            else:
                changes.append(event)
        others = self.blocks - holder.blocks
        for event in changes:
            if isinstance(event, Stored) and holder.learn(event):
                self._masks = None

        # An event that names hashes only must wait for the one that says what they stand for.
        waiting: list[Stored | Removed] = []
        waiting_shelves: set[tuple[int, str]] = set()
        for event in changes:
            if (waiting and (event.group, event.tier) in waiting_shelves) or _must_wait(holder, event):
                waiting.append(event)
                waiting_shelves.add((event.group, event.tier))
            else:
                self._change(holder, event, others, witness, applied)
        for event in waiting:
            self._change(holder, event, others, witness, applied)
        self.blocks = others + holder.blocks
        return applied

    def match(self, request: Request, prompt: Prompt | None = None) -> Match:
        """Matches one prompt of the request: by default the last, which the engine's usage describes."""
        prompt = prompt or request.prompts[-1]
        match = Match(prompt.length)
        if not len(prompt.tokens):
            return match
        root = root_key(request.adapter, request.salt)
        tokens = prompt.tokens.data.cast("B")
        for block_size, masks in self._masks_of(request.model).items():
            if path := self._runs.walk(root, tokens, block_size):
                _match_plain(self._runs, path, masks.plain, block_size, match)
                if masks.layered:
                    self._match_layered(path, masks.layered, block_size, match)
        return match

    def _change(
        self, holder: Holder, event: Stored | Removed, others: int, witness: Witness | None, applied: Applied
    ) -> None:
        shelf = holder.shelves.get((event.group, event.tier))
        if isinstance(event, Removed):
            if shelf:
                shelf.remove(event.hashes)
                if holder.inferred.ties and event.tier == GPU:
                    holder.inferred.removed(event.hashes, shelf)
            return
        if not event.hashes or not _lines_up(holder, event):
            return
        if shelf is None:
            shelf = holder.open_shelf(event.group, event.tier)
            self._masks = None
        if shelf is None or others + holder.blocks + len(event.hashes) > self.max_blocks:
            applied.over_cap += len(event.hashes)
        elif _has_content(holder, event):
            self._store_content(holder, shelf, event, witness, applied)
        else:
            for block_hash in event.hashes:
                if place := holder.place_of(block_hash):
                    shelf.add((block_hash,), self._runs.by_number[place >> OFFSET_BITS], place & OFFSET_MASK)
                else:
                    applied.orphaned += 1

    def _store_content(
        self, holder: Holder, shelf: Shelf, event: Stored, witness: Witness | None, applied: Applied
    ) -> None:
        parent = None
        if event.parent is None:
            parent_key = root_key(event.adapter, event.salt)
        else:
            parent = holder.place_of(event.parent)
            can_prove = event.tier == GPU and event.attention is Attention.FULL
            if parent is None and can_prove and witness and (prefix := witness.prefix_before(holder, event)):
                holder.inferred.tie(event.parent, prefix)
                applied.inferred += len(prefix)
                parent = holder.inferred.place_of(event.parent)
            if can_prove and event.parent in holder.inferred.ties:
                holder.inferred.prove(event.parent, event.hashes[0])
                parent = holder.place_of(event.parent)
            if parent is None:
                applied.orphaned += len(event.hashes)
                return
            parent_key = self._runs.key_at(parent)

        keys = chain(parent_key, event.tokens, event.block_size, event.opaque)
        count_copies = not (witness and witness.is_echo(holder, event))
        done = 0
        for run, offset, count in self._runs.extend(parent, keys):
            shelf.add(event.hashes[done : done + count], run, offset, count_copies)
            self._runs.release(run)
            done += count
        if witness:
            witness.saw(holder, keys)

    def _masks_of(self, model: str) -> dict[int, _Masks]:
        if self._masks is None:
            self._masks = {}
            for holder in self.holders:
                if holder and holder.block_size:
                    masks = self._masks.setdefault(holder.model, {}).setdefault(holder.block_size, _Masks())
                    if holder.is_plain:
                        masks.plain |= 1 << holder.slot
                    else:
                        masks.layered |= 1 << holder.slot
        return self._masks.get(model, {})

    def _match_layered(self, path: Path, mask: int, block_size: int, match: Match) -> None:
        bitmaps: dict[Holding, int] = {}
        present = depth = 0
        for run, passed in path:
            for holding in self._runs.holdings_of(run):
                if mask >> holding.slot & 1:
                    present |= 1 << holding.slot
                    bitmap = holding.held[run] & ((1 << passed) - 1)
                    bitmaps[holding] = bitmaps.get(holding, 0) | bitmap << depth
            depth += passed
        most_reusable = min(depth, (match.prompt_tokens - 1) // block_size)
        found: dict[tuple[int, float], int] = {}
        for slot in slots_of(present).tolist():
            if holder := self.holders[slot]:
                reach = holder.match(bitmaps, most_reusable, self._tier_weights)
                found[reach] = found.get(reach, 0) | 1 << slot
        for (blocks, weighted), holders in found.items():
            if blocks:
                match.levels.append(Level(holders, block_size, blocks, weighted, _key_of(path, blocks - 1)))


def _match_plain(runs: Runs, path: Path, unbroken: int, block_size: int, match: Match) -> None:
    depth = last_key = 0
    for run, passed in path:
        going_on = 0
        for reach, holders in runs.holders_by_reach(run):
            if holders := holders & unbroken:
                unbroken ^= holders
                if reach >= passed:
                    going_on |= holders
                else:
                    match.levels.append(
                        Level(holders, block_size, depth + reach, depth + reach, run.keys()[reach - 1])
                    )
        if unbroken and depth:
            match.levels.append(Level(unbroken, block_size, depth, depth, last_key))
        if not going_on:
            return
        unbroken = going_on
        depth += passed
        last_key = run.keys()[passed - 1]
    match.levels.append(Level(unbroken, block_size, depth, depth, last_key))


def _key_of(path: Path, block: int) -> int:
    for run, passed in path:
        if block < passed:
            return run.keys()[block]
        block -= passed
    raise IndexError(block)


def _lines_up(holder: Holder, event: Stored) -> bool:
    """Offload tiers may work in larger chunks, yet still name our blocks by hash."""
    return event.group in holder.needed_groups and (
        event.block_size in (0, holder.block_size) or event.tier != GPU
    )


def _has_content(holder: Holder, event: Stored) -> bool:
    """Sparse groups list only the blocks they keep, so their tokens cannot be told apart by block."""
    return (
        event.block_size == holder.block_size
        and len(event.tokens) == len(event.hashes) * event.block_size * TOKEN_BYTES
        and (event.attention is Attention.FULL or not holder.has_full_group)
    )


def _must_wait(holder: Holder, event: Stored | Removed) -> bool:
    return (
        isinstance(event, Stored)
        and not _has_content(holder, event)
        and not all(map(holder.place_of, event.hashes))
    )
