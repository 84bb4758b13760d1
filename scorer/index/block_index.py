"""Which holder has which blocks, learned from the engines' events. docs/index.md has the whole design.

Theory of operation

A stored event gives tokens and the engine's hashes. We chain our own keys over the tokens, give each key a
position in the tree that all holders share, and note that position under the engine's hash, by which later
events name parents and removals. A match walks the tree along a prompt and reads the holders' bitmaps.

    apply   about a microsecond for each block
    match   grows with the segments of the prompt that somebody holds, not with the fleet or the index

Invariants

- A block earns credit only if an event announced it, or a later block proves it. Unknown means not cached.
- Between calls, `blocks` is the sum over the holders, and at most `max_blocks`.
- A holder that was removed changes nothing, even when another has taken its slot.

The index is not thread-safe: one event loop owns it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from scorer.events import GPU, Attention, Cleared, Event, Removed, Stored
from scorer.index.hints import RequestHints, Witness, WitnessHints
from scorer.index.holder import Holder
from scorer.index.keys import TOKEN_BYTES, chain, root_key
from scorer.index.segments import HeldSegments, Path, Segments
from scorer.index.tier_blocks import TierBlocks
from scorer.match import Level, Match, slots_of
from scorer.request import Prompt, Request

TIER_WEIGHTS: Mapping[str, float] = {GPU: 1.0, "cpu": 0.5, "storage": 0.25}
MAX_BLOCKS = 20_000_000


@dataclass(slots=True)
class Applied:
    """What one batch of events did to the index."""

    orphaned: int = 0
    """Blocks that earn no credit, because their parent is unknown."""
    inferred: int = 0
    """Blocks that were never announced, but that a request and a later block proved to be cached."""
    over_cap: int = 0
    """Blocks that were left out, because the index is full."""
    confirmed: list[int] = field(default_factory=list, compare=False, repr=False)
    """The keys of the blocks that were stored or inferred."""


@dataclass(slots=True)
class _Masks:
    plain: int = 0
    layered: int = 0


@dataclass(slots=True)
class _Census:
    """The holders by model and block size. It is derived from them, and dropped when one changes."""

    masks: dict[str | None, dict[int, _Masks]] = field(default_factory=dict)
    block_sizes: set[int] = field(default_factory=set)


class BlockIndex:
    def __init__(self, *, max_blocks: int = MAX_BLOCKS, tier_weights: Mapping[str, float] | None = None):
        self.max_blocks = max_blocks
        self.blocks = 0
        self.holders: list[Holder | None] = []
        """By slot. A slot is reused once its holder is gone."""
        self._tier_weights = {**TIER_WEIGHTS, **(tier_weights or {})}
        self._segments = Segments()
        self._census: _Census | None = None
        self._watchers: list[tuple[Callable[[Holder], None], Callable[[Holder], None]]] = []

    @property
    def segments(self) -> int:
        """The size of the tree of keys."""
        return len(self._segments)

    @property
    def runs(self) -> int:
        """The older name of `segments`."""
        return self.segments

    @property
    def block_sizes(self) -> set[int]:
        """Those of all holders, with 0 for a holder that has told none yet."""
        return (self._census or self._take_census()).block_sizes

    def __contains__(self, holder: Holder) -> bool:
        return holder.slot < len(self.holders) and self.holders[holder.slot] is holder

    def watch(self, added: Callable[[Holder], None], removed: Callable[[Holder], None]) -> None:
        """Calls `added` for every holder, present or future, and `removed` for each that goes."""
        self._watchers.append((added, removed))
        for holder in filter(None, self.holders):
            added(holder)

    def add_holder(self, endpoint: str, model: str | None, rank: int = 0) -> Holder:
        if None not in self.holders:
            self.holders.append(None)
        slot = self.holders.index(None)
        holder = self.holders[slot] = Holder(self._segments, slot, endpoint, rank, model)
        self._census = None
        for added, _ in self._watchers:
            added(holder)
        return holder

    def remove_holder(self, holder: Holder) -> None:
        """Like every method here, it does nothing for a holder that is already gone."""
        if holder in self:
            self.clear(holder)
            self.holders[holder.slot] = None
            holder.is_removed = True
            for _, removed in self._watchers:
                removed(holder)

    def set_model(self, holder: Holder, model: str | None) -> None:
        """Events name no model, so blocks may arrive before it is known."""
        if holder.model != model and holder in self:
            if holder.model is not None:
                self.clear(holder)
            holder.model = model
            self._census = None

    def clear(self, holder: Holder) -> None:
        """Forgets the holder's blocks and its block size."""
        if holder in self:
            self.blocks -= holder.blocks
            holder.forget()
            self._census = None

    def apply(
        self,
        holder: Holder,
        events: Sequence[Event],
        witness: Witness | None = None,
        *,
        hints: RequestHints | None = None,
    ) -> Applied:
        """Applies one batch. Its groups may come in any order."""
        if witness:
            applied = self.apply(holder, events, hints=WitnessHints(witness))
            if applied.confirmed:
                witness.saw(holder, applied.confirmed)
            return applied
        applied = Applied()
        if holder not in self:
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
                self._census = None

        # An event that names hashes only must wait for the one that says what they stand for.
        waiting: list[Stored | Removed] = []
        waiting_tiers: set[tuple[int, str]] = set()
        for event in changes:
            if (waiting and (event.group, event.tier) in waiting_tiers) or _must_wait(holder, event):
                waiting.append(event)
                waiting_tiers.add((event.group, event.tier))
            else:
                self._change(holder, event, others, hints, applied)
        for event in waiting:
            self._change(holder, event, others, hints, applied)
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
        census = self._census or self._take_census()
        for block_size, masks in census.masks.get(request.model, {}).items():
            if path := self._segments.walk(root, tokens, block_size):
                _match_plain(self._segments, path, masks.plain, block_size, match)
                if masks.layered:
                    self._match_layered(path, masks.layered, block_size, match)
        return match

    def _change(
        self,
        holder: Holder,
        event: Stored | Removed,
        others: int,
        hints: RequestHints | None,
        applied: Applied,
    ) -> None:
        tier_blocks = holder.tiers.get((event.group, event.tier))
        if isinstance(event, Removed):
            if tier_blocks:
                tier_blocks.remove(event.hashes)
                if holder.inferred.by_last_hash and event.tier == GPU:
                    holder.inferred.removed(event.hashes, tier_blocks)
            return
        if not event.hashes or not _lines_up(holder, event):
            return
        if tier_blocks is None:
            tier_blocks = holder.open_tier(event.group, event.tier)
            self._census = None
        if tier_blocks is None or others + holder.blocks + len(event.hashes) > self.max_blocks:
            applied.over_cap += len(event.hashes)
        elif _has_content(holder, event):
            self._store_content(holder, tier_blocks, event, hints, applied)
        else:
            for block_hash in event.hashes:
                if position := holder.position_of(block_hash):
                    tier_blocks.add((block_hash,), *self._segments.locate(position))
                else:
                    applied.orphaned += 1

    def _store_content(
        self,
        holder: Holder,
        tier_blocks: TierBlocks,
        event: Stored,
        hints: RequestHints | None,
        applied: Applied,
    ) -> None:
        parent = None
        if event.parent is None:
            parent_key = root_key(event.adapter, event.salt)
        else:
            parent = holder.position_of(event.parent)
            can_prove = event.tier == GPU and event.attention is Attention.FULL
            if parent is None and can_prove and hints and (prefix := hints.inferred_prefix(holder, event)):
                holder.inferred.add(event.parent, prefix)
                applied.inferred += len(prefix)
                applied.confirmed += prefix
                parent = holder.inferred.position_of(event.parent)
            if can_prove and event.parent in holder.inferred.by_last_hash:
                holder.inferred.prove(event.parent, event.hashes[0])
                parent = holder.position_of(event.parent)
            if parent is None:
                applied.orphaned += len(event.hashes)
                return
            parent_key = self._segments.key_at(parent)

        keys = chain(parent_key, event.tokens, event.block_size, event.opaque)
        count_copies = not (hints and hints.is_reannouncement(holder, event))
        done = 0
        for segment, offset, count in self._segments.extend(parent, keys):
            tier_blocks.add(event.hashes[done : done + count], segment, offset, count_copies)
            self._segments.release(segment)
            done += count
        applied.confirmed += keys

    def _take_census(self) -> _Census:
        census = self._census = _Census()
        for holder in filter(None, self.holders):
            census.block_sizes.add(holder.block_size)
            if holder.block_size:
                masks = census.masks.setdefault(holder.model, {}).setdefault(holder.block_size, _Masks())
                if holder.is_plain:
                    masks.plain |= 1 << holder.slot
                else:
                    masks.layered |= 1 << holder.slot
        return census

    def _match_layered(self, path: Path, mask: int, block_size: int, match: Match) -> None:
        bitmaps: dict[HeldSegments, int] = {}
        present = depth = 0
        for segment, passed in path:
            for held in self._segments.held_by(segment):
                if mask >> held.slot & 1:
                    present |= 1 << held.slot
                    bitmap = held.bitmaps[segment] & ((1 << passed) - 1)
                    bitmaps[held] = bitmaps.get(held, 0) | bitmap << depth
            depth += passed
        most_reusable = min(depth, (match.prompt_tokens - 1) // block_size)
        found: dict[tuple[int, float], int] = {}
        for slot in slots_of(present).tolist():
            if holder := self.holders[slot]:
                held_prefix = holder.match(bitmaps, most_reusable, self._tier_weights)
                found[held_prefix] = found.get(held_prefix, 0) | 1 << slot
        for (blocks, weighted), holders in found.items():
            if blocks:
                match.levels.append(Level(holders, block_size, blocks, weighted, _key_of(path, blocks - 1)))


def _match_plain(segments: Segments, path: Path, unbroken: int, block_size: int, match: Match) -> None:
    depth = last_key = 0
    for segment, passed in path:
        going_on = 0
        for held_prefix, holders in segments.held_prefixes(segment):
            if holders := holders & unbroken:
                unbroken ^= holders
                if held_prefix >= passed:
                    going_on |= holders
                else:
                    match.levels.append(
                        Level(
                            holders,
                            block_size,
                            depth + held_prefix,
                            depth + held_prefix,
                            segment.keys()[held_prefix - 1],
                        )
                    )
        if unbroken and depth:
            match.levels.append(Level(unbroken, block_size, depth, depth, last_key))
        if not going_on:
            return
        unbroken = going_on
        depth += passed
        last_key = segment.keys()[passed - 1]
    match.levels.append(Level(unbroken, block_size, depth, depth, last_key))


def _key_of(path: Path, block: int) -> int:
    for segment, passed in path:
        if block < passed:
            return segment.keys()[block]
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
        and not all(map(holder.position_of, event.hashes))
    )
