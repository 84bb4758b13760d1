"""Which holder has which blocks, learned from the engines' events.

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

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from scorer.events import GPU, Cleared, Event, Removed, Stored
from scorer.index.hints import SentRequests
from scorer.index.holder import Holder
from scorer.index.keys import Keying, root_key
from scorer.index.segments import Path, Segment, Segments, SegmentTree
from scorer.index.stores import Store, lengthened, stores_of
from scorer.index.tokens.tree import TokenTree
from scorer.index.writer import Applied, BatchWriter, WriterContext, write_usual
from scorer.match import Level, Match
from scorer.media.table import MediaTable
from scorer.request import Prompt, Request

TIER_WEIGHTS: Mapping[str, float] = {GPU: 1.0, "cpu": 0.5, "storage": 0.25}
MAX_BLOCKS = 20_000_000
# The holders share this equally.
_MAX_ORPHAN_BYTES = 128 << 20
# One audit can be off by a block because of an eviction, but hardly this many in a row.
_AUDITS_TO_CONVINCE = 3


class Watcher(NamedTuple):
    """What to call when a holder is added, has lost all its blocks, or is removed."""

    added: Callable[[Holder], None]
    cleared: Callable[[Holder], None]
    removed: Callable[[Holder], None]


class _Walk(NamedTuple):
    """Holders that agree on all this share one walk along a prompt."""

    keying: Keying
    spare_tokens: int
    is_by_token: bool


@dataclass(slots=True)
class _Masks:
    """The holders of one model and walk, by the way in which their hits are worked out."""

    plain: int = 0
    dropping: int = 0
    """They are plain, but drop the last block of a hit."""
    layered: dict[Hashable, int] = field(default_factory=dict)
    """They have several groups or tiers, and are listed by shape."""
    every: int = 0
    stores: list[Store] = field(default_factory=list)


@dataclass(slots=True)
class _Census:
    """The holders by model and keying. It is derived from them, and dropped when one changes."""

    masks: dict[str | None, dict[_Walk, _Masks]] = field(default_factory=dict)
    keyings: set[Keying] = field(default_factory=set)


class BlockIndex:
    """The blocks of every holder. Feed it events with `apply`, and ask it about prompts with `match`."""

    def __init__(
        self,
        *,
        max_blocks: int = MAX_BLOCKS,
        tier_weights: Mapping[str, float] | None = None,
        shared_tiers: Collection[str] = (),
    ):
        self.max_blocks = max_blocks
        self.blocks = 0
        self.holders: list[Holder | None] = []
        """By slot. A slot is reused once its holder is gone."""
        self.media = MediaTable()
        self._tier_weights = {**TIER_WEIGHTS, **(tier_weights or {})}
        self._shared_tiers = shared_tiers
        self._segments = Segments()
        self._tokens = TokenTree()
        self._census: _Census | None = None
        self._censuses_taken = 0
        self._watchers: list[Watcher] = []
        self._context = WriterContext(
            self._segments, self._make_room, lambda: _MAX_ORPHAN_BYTES // len(self.holders)
        )

    @property
    def segments(self) -> int:
        """The size of the trees of keys and of tokens."""
        return len(self._segments) + len(self._tokens)

    @property
    def keyings(self) -> set[Keying]:
        """Those of all holders, with a block size of 0 for a holder that has told none yet."""
        return (self._census or self._take_census()).keyings

    def __contains__(self, holder: Holder) -> bool:
        return holder.slot < len(self.holders) and self.holders[holder.slot] is holder

    def watch(self, watcher: Watcher) -> None:
        """The present holders count as added. A holder is cleared before it is removed."""
        self._watchers.append(watcher)
        for holder in filter(None, self.holders):
            watcher.added(holder)

    def add_holder(self, endpoint: str, model: str | None, rank: int = 0) -> Holder:
        if None not in self.holders:
            self.holders.append(None)
        slot = self.holders.index(None)
        holder = self.holders[slot] = Holder(self._segments, self._tokens, slot, endpoint, rank, model)
        self._census = None
        for watcher in self._watchers:
            watcher.added(holder)
        return holder

    def remove_holder(self, holder: Holder) -> None:
        """Like every method here, it does nothing for a holder that is already gone."""
        if holder in self:
            self.clear(holder)
            self.holders[holder.slot] = None
            holder.is_removed = True
            for watcher in self._watchers:
                watcher.removed(holder)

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
            self._change(holder, holder.forget)
            for watcher in self._watchers:
                watcher.cleared(holder)

    def apply(self, holder: Holder, events: Sequence[Event], *, hints: SentRequests | None = None) -> Applied:
        """Applies one batch. Its groups may come in any order."""
        if holder not in self:
            return Applied()
        applied = Applied(0, 0, 0, [], [])
        if holder.only_tier and not holder.unreported_over_cap:
            tier_blocks = holder.only_tier[1]
            before = tier_blocks.blocks
            done = write_usual(self._segments, holder, events, applied, self.max_blocks - self.blocks)
            holder.blocks += (added := tier_blocks.blocks - before)
            self.blocks += added
            if done == len(events):
                return applied
            events = events[done:]
        changes: list[Stored | Removed] = []
        for event in events:
            if isinstance(event, Stored):
                if event.salt is not None:
                    self.note_salt()
                if holder.layout.is_new(event):
                    self._change(holder, partial(holder.learn, event))
            elif isinstance(event, Cleared):
                self.clear(holder)
                applied = Applied()
                changes.clear()
                continue
            changes.append(event)
        shape = holder.shape()
        applied.over_cap, holder.unreported_over_cap = holder.unreported_over_cap, 0
        BatchWriter(self._context, holder, hints, changes, applied, self.max_blocks - self.blocks).write()
        self._recount(holder)
        if holder.shape() != shape:
            self._census = None
        return applied

    def note_salt(self) -> None:
        """Tells that clients use `cache_salt`. From now on, blocks whose salt is unknown earn nothing."""
        if not self._context.has_seen_salt:
            self._context.has_seen_salt = True
            for holder in filter(None, self.holders):
                self._change(holder, partial(holder.drop_tiers, holder.assumed_unsalted))

    def note_usage(self, holder: Holder, predicted_tokens: int, cached_tokens: int) -> None:
        """Takes in an audit: `cached_tokens` as we predicted them, and as the engine reported them.

        With EAGLE or MTP an engine may compute the last block of a hit again. Only its usage shows that.
        """
        if holder not in self or not holder.block_size or holder.layout.is_radix:
            return
        error = predicted_tokens - cached_tokens
        if error == (-holder.block_size if holder.drops_block else holder.block_size):
            holder.contrary_audits += 1
        elif predicted_tokens and not error:
            holder.contrary_audits = 0
        if holder.contrary_audits == _AUDITS_TO_CONVINCE:
            holder.drops_block, holder.contrary_audits = not holder.drops_block, 0
            self._census = None

    def match(self, request: Request, prompt: Prompt | None = None) -> Match:
        """Matches one prompt of the request: by default the last, which the engine's usage describes.

        It reaches through the media items that are known by now, and changes nothing.
        """
        prompt = prompt or request.prompts[-1]
        if prompt.media:
            prompt = self.media.spliced_prompt(request.model, prompt)
        match = Match(prompt.length, [])
        if not len(prompt.tokens):
            return match
        root = root_key(request.adapter, request.salt)
        census = self._census or self._take_census()
        for (keying, spare_tokens, is_by_token), masks in census.masks.get(request.model, {}).items():
            size, lookahead = keying
            tokens, parent = prompt.tokens, root
            if lookahead:
                end = prompt.length - spare_tokens
                tokens, parent = tokens[lookahead:end], keying.first_parent(root, tokens)
            if len(tokens) < size:
                continue
            ids = tokens.data.cast("B")
            path = self._tokens.walk(parent, ids) if is_by_token else self._segments.walk(parent, ids, size)
            if not path:
                continue
            tree = self._tokens if is_by_token else self._segments
            if masks.plain:
                _match_plain(tree, path, masks.plain, size, match)
            if masks.dropping:
                self._match_dropping(path, masks.dropping, size, match)
            if masks.layered:
                self._match_layered(tree, path, masks.layered.values(), size, match)
            for store in masks.stores:
                blocks, weighted = store.hit(self._segments, path, prompt.length, self._tier_weights)
                if blocks:
                    key = _key_of(path, blocks - 1)
                    stored = Level(store.readers, size, blocks, weighted, key, lookahead)
                    match.levels = list(lengthened(match.levels, stored))
            for level in match.levels if lookahead else ():
                if level.mask & masks.every:
                    level.lookahead = lookahead
        return match

    def _change(self, holder: Holder, change: Callable[[], None]) -> None:
        """Makes a change that can drop the holder's blocks, and keeps what is derived from them true."""
        change()
        self._recount(holder)
        self._census = None

    def _recount(self, holder: Holder) -> None:
        blocks = holder.count_blocks()
        self.blocks += blocks - holder.blocks
        holder.blocks = blocks

    def _make_room(self, holder: Holder, new_blocks: int) -> int:
        """Returns how many blocks fit. In a full index, those that never remove blocks lose them."""
        self._recount(holder)
        if self.blocks + new_blocks > self.max_blocks and (found := self._hoarder(holder, new_blocks)):
            hoarder, drop = found
            before = hoarder.blocks
            self._change(hoarder, drop)
            hoarder.unreported_over_cap += before - hoarder.blocks
        return self.max_blocks - self.blocks

    def _hoarder(self, asking: Holder, new_blocks: int) -> tuple[Holder, Callable[[], None]] | None:
        if offloaders := [each for each in self.holders if each and each.offload_without_removals()]:
            largest = max(offloaders, key=lambda each: each.blocks)
            return largest, partial(largest.drop_tiers, largest.offload_without_removals())
        hoarder = max(filter(None, self.holders), key=lambda each: each.stored_since_removal)
        # A healthy engine with a full cache removes about as much as it stores, in every batch.
        usual = max(2 * (asking.stored_since_removal + new_blocks), hoarder.blocks // 4)
        return (hoarder, hoarder.drop_blocks) if hoarder.stored_since_removal > usual else None

    def _take_census(self) -> _Census:
        self._censuses_taken += 1
        census = self._census = _Census()
        for holder in filter(None, self.holders):
            layout = holder.layout
            census.keyings.add(layout.keying)
            if holder.block_size:
                walk = _Walk(layout.keying, layout.spare_tokens, holder.token_cache is not None)
                masks = census.masks.setdefault(holder.model, {}).setdefault(walk, _Masks())
                masks.every |= 1 << holder.slot
                if not _is_plain(holder):
                    shape = holder.shape()
                    masks.layered[shape] = masks.layered.get(shape, 0) | 1 << holder.slot
                elif holder.drops_block:
                    masks.dropping |= 1 << holder.slot
                else:
                    masks.plain |= 1 << holder.slot
        for model, walks in census.masks.items():
            holders = [each for each in self.holders if each and each.model == model]
            silent = sum(1 << each.slot for each in holders if not each.block_size and len(walks) == 1)
            for masks in walks.values():
                alike = [each for each in holders if masks.every >> each.slot & 1]
                masks.stores = stores_of(alike, silent, self._shared_tiers)
        return census

    def _match_dropping(self, path: Path, mask: int, block_size: int, match: Match) -> None:
        held = Match(match.prompt_tokens)
        _match_plain(self._segments, path, mask, block_size, held)
        for level in held.levels:
            if (blocks := match.reusable(level.blocks, block_size) // block_size - 1) > 0:
                match.levels.append(Level(level.mask, block_size, blocks, blocks, _key_of(path, blocks - 1)))

    def _match_layered(
        self, tree: SegmentTree[Any], path: Path, shapes: Iterable[int], block_size: int, match: Match
    ) -> None:
        """Holders of one shape with equal bitmaps along the path have equal hits, so one answers for all."""
        classes, present = list(shapes), 0
        for segment, _ in path:
            alike = self._alike(tree, segment)
            present |= sum(alike)
            classes = _split(classes, alike)
        found: dict[tuple[int, float], int] = {}
        for mask in classes:
            if mask & present and (holder := self.holders[mask.bit_length() - 1]):
                bitmaps, depth = dict.fromkeys(holder.tables(), 0), 0
                for segment, passed in path:
                    for held in bitmaps:
                        if bitmap := held.bitmaps.get(segment):
                            bitmaps[held] |= (bitmap & ((1 << passed) - 1)) << depth
                    depth += passed
                hit = holder.match(bitmaps, depth, match.prompt_tokens, self._tier_weights)
                found[hit] = found.get(hit, 0) | mask
        for (blocks, weighted), holders in found.items():
            if blocks:
                match.levels.append(Level(holders, block_size, blocks, weighted, _key_of(path, blocks - 1)))

    def _alike(self, tree: SegmentTree[Any], segment: Segment) -> tuple[int, ...]:
        if segment.alike is None or segment.alike[0] != self._censuses_taken:
            masks: dict[tuple[int, ...], int] = {}
            for slot in {held.slot for held in tree.held_by(segment)}:
                if holder := self.holders[slot]:
                    bitmaps = tuple([held.bitmaps.get(segment, 0) for held in holder.tables()])
                    masks[bitmaps] = masks.get(bitmaps, 0) | 1 << slot
            segment.alike = self._censuses_taken, tuple(masks.values())
        return segment.alike[1]


def _split(classes: list[int], masks: Sequence[int]) -> list[int]:
    """Parts each class by the masks, which do not overlap."""
    parts = []
    for rest in classes:
        for mask in masks if rest & (rest - 1) else ():
            if part := rest & mask:
                parts.append(part)
                if not (rest := rest ^ part):
                    break
        if rest:
            parts.append(rest)
    return parts


def _is_plain(holder: Holder) -> bool:
    return len(holder.token_cache.tiers) == 1 if holder.token_cache else holder.is_plain


def _match_plain(tree: SegmentTree[Any], path: Path, unbroken: int, block_size: int, match: Match) -> None:
    depth = last_key = 0
    for segment, passed in path:
        going_on = 0
        for held_prefix, holders in tree.held_prefixes(segment):
            if holders := holders & unbroken:
                unbroken ^= holders
                if held_prefix >= passed:
                    going_on |= holders
                else:
                    blocks, key = depth + held_prefix, segment.key(held_prefix - 1)
                    match.levels.append(Level(holders, block_size, blocks, blocks, key))
        if unbroken and depth:
            match.levels.append(Level(unbroken, block_size, depth, depth, last_key))
        if not going_on:
            return
        unbroken = going_on
        depth += passed
        last_key = segment.key(passed - 1)
    match.levels.append(Level(unbroken, block_size, depth, depth, last_key))


def _key_of(path: Path, block: int) -> int:
    for segment, passed in path:
        if block < passed:
            return segment.key(block)
        block -= passed
    raise IndexError(block)
