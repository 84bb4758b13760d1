"""Writes one batch of a holder's events into the index.

Theory of operation

What a stored event can tell depends on its source:

    full attention on the GPU    its tokens give the keys, and its hashes their names
    another group beside that    its hashes are looked up; its tokens cannot be told apart by block
    a model with no such group   `sparse.py` works out which blocks are listed
    an offload tier              `offload.py` finds its chunks by their hashes, or else by their tokens

Events of the first kind go first, since the others need their hashes. Within one group and tier, the order of
the batch is kept.

Only an event that lists block 0 on the GPU shows its salt. For any other start of a prompt, the salt comes
from the request that we sent, or from the one prompt on the GPU that has these tokens. Failing both, the
blocks count as unsalted while no salt has been seen anywhere, and otherwise earn nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from scorer.events import GPU, Attention, Event, Removed, Stored
from scorer.index.hints import SentRequests
from scorer.index.holder import Holder
from scorer.index.keys import TOKEN_BYTES, Announcement, chain, event_keys, root_key
from scorer.index.offload import OffloadWriter
from scorer.index.orphans import Orphan
from scorer.index.segments import Segments
from scorer.index.shared_parts import Part, PartKeys
from scorer.index.small_blocks import SmallBlocks
from scorer.index.sparse import Span, SparsePlacer, is_output
from scorer.index.tier_blocks import TierBlocks
from scorer.index.tokens.cache import TokenCache, as_blocks

_FULL = Attention.FULL


@dataclass(slots=True)
class Applied:
    """What one batch of events did to the index."""

    orphaned: int = 0
    """Blocks that earn no credit for now, because their parent or their salt is unknown."""
    inferred: int = 0
    """Blocks that were never announced, but that a request and a later block proved to be cached."""
    over_cap: int = 0
    """Blocks that were left out or dropped, because the index is full."""
    confirmed: list[int] = field(default_factory=list, compare=False, repr=False)
    """The keys of the blocks that the engine is now known to have computed."""
    announcements: list[Announcement] = field(default_factory=list, compare=False, repr=False)


@dataclass(slots=True)
class WriterContext:
    """What the writers of all batches share."""

    segments: Segments
    make_room: Callable[[Holder, int], int]
    """Is asked for room for this many blocks of a holder, and returns how many fit."""
    max_orphan_bytes: Callable[[], int]
    has_seen_salt: bool = False


def write_usual(
    segments: Segments, holder: Holder, batch: Sequence[Event], applied: Applied, room: int
) -> int:
    """Does what `BatchWriter` would for the events that make up nearly all of a busy engine's stream.

    They are removals, and text that follows a known block, on a holder with one group and one tier. It stops
    at the first other event, and returns how many it wrote.
    """
    assert holder.only_tier
    (group, tier_blocks), layout = holder.only_tier, holder.layout
    size, orphans, inferred = layout.keying.block_size, holder.orphans, holder.inferred.by_last_hash
    for done, event in enumerate(batch):
        if type(event) is Removed and event.tier == GPU and event.group == group:
            holder.stored_since_removal = 0
            tier_blocks.remove(event.hashes)
            if inferred:
                holder.inferred.removed(event.hashes, tier_blocks)
            if orphans.size:
                orphans.remove(event)
            continue
        if type(event) is not Stored or event.parent is None or event.salt is not None:
            return done
        hashes, tokens = event.hashes, event.tokens
        count = len(hashes)
        if (
            event.tier != GPU
            or event.group != group
            or event.block_size != size
            or event.attention is not _FULL
            or event.is_radix is not layout.is_radix
            or event.lookahead
            or event.media
            or event.opaque
            or not 0 < count <= room
            or len(tokens) != count * size * TOKEN_BYTES
            or not (parent := tier_blocks.position_of(event.parent))
            or (inferred and event.parent in inferred)
            or (orphans.size and orphans.has_children(hashes))
        ):
            return done
        if count == 1 and (appended := tier_blocks.append(parent, hashes[0], tokens)):
            parent_key, keys = appended[0], [appended[1]]
        else:
            parent_key = segments.key_at(parent)
            keys = chain(parent_key, tokens, size)
            _add_chain(segments, tier_blocks, parent, hashes, keys, count_copies=True)
        room -= count
        holder.stored_since_removal += count
        applied.confirmed += keys
        applied.announcements.append((event, parent_key, keys))
    return len(batch)


def _add_chain(
    segments: Segments,
    tier_blocks: TierBlocks,
    parent: int | None,
    hashes: Sequence[int],
    keys: list[int],
    count_copies: bool,
) -> None:
    done = 0
    for segment, offset, count in segments.extend(parent, keys):
        tier_blocks.add(hashes[done : done + count], segment, offset, count_copies)
        done += count
    if not segment.held_by:
        segments.release(segment)


@dataclass(slots=True)
class BatchWriter:
    """The state of one call of `BlockIndex.apply`."""

    context: WriterContext
    holder: Holder
    hints: SentRequests | None
    batch: Sequence[Stored | Removed]
    applied: Applied
    room: int
    """At least this many more blocks fit in the index."""
    sparse_ranges: list[Announcement] = field(default_factory=list)
    """The placed events of a model with no full-attention group, whichever of their blocks they list."""

    def write(self) -> None:
        if self.holder.token_cache:
            self._write_tokens(self.holder.token_cache)
            return
        waiting: list[Stored | Removed] = []
        waiting_tiers: set[tuple[int, str]] = set()
        for event in self.batch:
            if waiting and (event.group, event.tier) in waiting_tiers:
                waiting.append(event)
            elif isinstance(event, Removed):
                self._remove(event)
            elif (has_content := self._has_content(event)) or all(map(self.holder.position_of, event.hashes)):
                self._store(event, has_content)
            else:
                waiting.append(event)
                waiting_tiers.add((event.group, event.tier))
        for event in waiting:
            if isinstance(event, Removed):
                self._remove(event)
            else:
                self._store(event, self._has_content(event))

    def _write_tokens(self, cache: TokenCache) -> None:
        holder = self.holder
        tokens_before = partial(self.hints.tokens_before, holder) if self.hints else None
        for event in self.batch:
            if isinstance(event, Removed):
                holder.stored_since_removal = 0
                cache.remove(event)
                continue
            count = as_blocks(len(event.hashes))
            if count > self.room:
                self.room = self.context.make_room(holder, count)
            if count > self.room:
                self.applied.over_cap += count
            else:
                self.room -= count
                holder.stored_since_removal += count
                orphaned, inferred = cache.store(event, tokens_before, self.context.max_orphan_bytes())
                self.applied.orphaned += as_blocks(orphaned)
                self.applied.inferred += as_blocks(inferred)

    def _has_content(self, event: Stored) -> bool:
        """Whether the event's own tokens say what its GPU blocks are."""
        layout = self.holder.layout
        size, lookahead = layout.keying
        if event.tier != GPU or event.block_size != size or not size:
            return False
        if event.hashes and len(event.lookahead) != lookahead * TOKEN_BYTES:
            return False
        blocks, rest = divmod(len(event.tokens), size * TOKEN_BYTES)
        if layout.has_full_group:
            return event.attention is Attention.FULL and blocks == len(event.hashes) and not rest
        return blocks >= max(1, len(event.hashes)) and not rest

    def _remove(self, event: Removed) -> None:
        holder = self.holder
        holder.stored_since_removal = 0
        if tier_blocks := holder.tiers.get((event.group, event.tier)):
            tier_blocks.remove(event.hashes)
            if holder.inferred.by_last_hash and event.tier == GPU:
                holder.inferred.removed(event.hashes, tier_blocks)
            if holder.placers and event.tier == GPU and (placer := holder.placers.get(event.group)):
                placer.unconfirmed.remove(
                    [each for each in event.hashes if not tier_blocks.position_of(each)]
                )
        elif small_blocks := holder.small_tiers.get((event.group, event.tier)):
            small_blocks.remove(event.hashes)
        if holder.orphans.size and event.tier == GPU:
            holder.orphans.remove(event)

    def _store(self, event: Stored, has_content: bool, adopts: bool = True) -> None:
        holder = self.holder
        layout = holder.layout
        if event.group not in layout.groups or not (
            event.hashes or (has_content and not layout.has_full_group)
        ):
            return
        count = len(event.hashes)
        if event.tier != GPU:
            count *= max(1, event.block_size // holder.block_size)
        if count > self.room:
            self.room = self.context.make_room(holder, count)
        where = event.group, event.tier
        held = holder.tiers.get(where) or holder.small_tiers.get(where) or holder.open_tier(*where)
        if held is None or count > self.room:
            self.applied.over_cap += count
            return
        self.room -= count
        holder.stored_since_removal += count
        is_full = has_content and layout.has_full_group
        if not is_full and self._is_reannouncement(event):
            return  # It lists every block of the hit, even those that a window group does not hold.
        if event.tier != GPU:
            offload = OffloadWriter(self.context.segments, holder, self._assume_unsalted)
            self.applied.orphaned += offload.store(held, event)
        elif isinstance(held, SmallBlocks):
            self._store_small(held, event)
        elif not has_content:
            self._store_named(held, event)
        elif not is_full:
            self._store_sparse(held, event)
        elif not self._store_full(held, event):
            self._keep_orphan(event)
        elif adopts and holder.orphans.size:
            self._adopt(event.hashes)

    def _store_full(self, tier_blocks: TierBlocks, event: Stored) -> bool:
        """Stores a full-attention event of the GPU. Returns False if its parent is unknown."""
        holder, hashes = self.holder, event.hashes
        if event.parent is None:
            parent, parent_key = None, root_key(event.adapter, event.salt)
            if event.salt is not None:
                holder.salted_roots.append(parent_key)
        elif parent := holder.position_of(event.parent):
            parent_key = self.context.segments.key_at(parent)
            if event.parent in holder.inferred.by_last_hash:
                holder.inferred.prove(event.parent, hashes[0])
        else:
            return False
        keys = event_keys(event, parent_key, event.block_size)
        count_copies = event.parent is not None or not self._is_reannouncement(event)
        _add_chain(self.context.segments, tier_blocks, parent, hashes, keys, count_copies)
        self.applied.confirmed += keys
        self.applied.announcements.append((event, parent_key, keys))
        return True

    def _is_reannouncement(self, event: Stored) -> bool:
        lists_all = len(event.tokens) == len(event.hashes) * event.block_size * TOKEN_BYTES > 0
        return bool(
            self.hints
            and lists_all
            and event.tier == GPU
            and self.hints.is_reannouncement(self.holder, event)
        )

    def _store_named(self, tier_blocks: TierBlocks, event: Stored) -> None:
        """Stores GPU blocks by their hashes, which another group or tier has told us."""
        holder = self.holder
        group = holder.layout.groups[event.group]
        positions = list(map(holder.position_of, event.hashes))
        if event.block_size not in (0, group.block_size) and group.attention is not Attention.STATE:
            return  # It is a partial block, and only a Mamba state is of use on its own.
        if all(positions) or not self._follows_orphan(event):
            self.applied.orphaned += tier_blocks.add_known(event.hashes, positions)

    def _store_small(self, small_blocks: SmallBlocks, event: Stored) -> None:
        holder = self.holder
        group = holder.layout.groups[event.group]
        if event.block_size != group.block_size:
            return
        parts, needed = small_blocks.parts, group.needed_blocks
        if holder.layout.has_full_group:
            placed = list(self._parts_of(event.hashes, parts, parts))
            if not placed and self._follows_orphan(event):
                return
        else:
            hashes = self._countable_hashes(small_blocks, event)
            placed = list(self._parts_of(hashes, parts, needed))
            if hashes and not holder.position_of(hashes[-1]):
                small_blocks.keep_open_run(hashes[-needed:])
        part_keys = None
        # Only such a window needs a block whole for one hit, and keeps just its last parts for another.
        if placed and needed > parts and needed % parts:
            announced = self.sparse_ranges or self.applied.announcements
            # The groups of one request announce the same range, so they name the same parent.
            own = [each for each in announced if each[0].parent == event.parent]
            part_keys = PartKeys(own, holder.layout.keying, group.block_size)
        small_blocks.add(event.hashes, placed, part_keys)

    def _countable_hashes(self, small_blocks: SmallBlocks, event: Stored) -> list[int]:
        """The small blocks along which we may count back, in a model with no full-attention group."""
        groups = self.holder.layout.groups
        before = small_blocks.take_open_run(event.parent)
        if len(event.tokens) == len(event.hashes) * event.block_size * TOKEN_BYTES:
            return [*before, *event.hashes]
        # Beside larger Mamba blocks a window can end anywhere, so we cannot tell where two of them part.
        ends_anywhere = event.attention is Attention.WINDOW and any(
            each.attention is Attention.STATE and each.block_size > event.block_size
            for each in groups.values()
        )
        return (
            [] if ends_anywhere and len(event.hashes) > groups[event.group].needed_blocks else [*event.hashes]
        )

    def _parts_of(self, hashes: Sequence[int], parts: int, most: int) -> Iterator[tuple[int, Part]]:
        """Places small blocks by counting back, at most `most` of them, from each hash that we know.

        A hash covers all the tokens up to its block's end, so a block and its last part have the same one.
        vLLM keeps runs of small blocks that end at such an edge.
        """
        position, number, left = None, 0, 0
        for block_hash in reversed(hashes):
            if known := self.holder.position_of(block_hash):
                position, number, left = known, parts, most
            if position and left and not number:
                position, number = self.context.segments.before(position), parts
            if position and left:
                number, left = number - 1, left - 1
                yield block_hash, Part(position, number)

    def _assume_unsalted(self, event: Stored) -> int | None:
        if self.context.has_seen_salt:
            return None
        self.holder.assumed_unsalted.add((event.group, event.tier))
        return root_key(event.adapter, None)

    def _store_sparse(self, tier_blocks: TierBlocks, event: Stored) -> None:
        holder = self.holder
        placer = holder.placers.get(event.group)
        if placer is None:
            group = holder.layout.groups[event.group]
            placer = SparsePlacer(self.context.segments, tier_blocks, group, holder.layout)
            holder.placers[event.group] = placer
        placer.confirm(event)
        blocks = len(event.tokens) // (event.block_size * TOKEN_BYTES)
        start = self._start_of(event, placer, blocks)
        if start is None or len(event.lookahead) != holder.layout.keying.lookahead * TOKEN_BYTES:
            self.applied.orphaned += len(event.hashes)
            if event.parent is None or start:
                placer.break_off()
            return
        before, parent_key, reusable_blocks = start
        keys = event_keys(event, parent_key, event.block_size)
        span = Span(before.parent, before.keys + keys)
        placer.place(event.hashes, span, blocks, reusable_blocks)
        self.applied.confirmed += keys
        self.sparse_ranges.append((event, parent_key, keys))
        if blocks == len(event.hashes):
            self.applied.announcements.append((event, parent_key, keys))

    def _start_of(
        self, event: Stored, placer: SparsePlacer, blocks: int
    ) -> tuple[Span, int, int | None] | None:
        """The blocks before a sparse event's range, the key that it follows, and `Sender.reusable_blocks`."""
        parent = None if event.parent is None else self.holder.position_of(event.parent)
        sender = self.hints.sender(self.holder, event) if self.hints and not is_output(event) else None
        reusable = sender.reusable_blocks if sender else None
        if parent:
            key = self.context.segments.key_at(parent)
            return Span(parent, []), key, reusable if sender and sender.prefix[-1:] == [key] else None
        if event.parent is None and (event.salt is not None or blocks == len(event.hashes)):
            return Span(None, []), root_key(event.adapter, event.salt), reusable
        if sender:
            return Span(None, sender.prefix), (sender.prefix or [sender.root])[-1], reusable
        if event.parent is None:
            root = self._assume_unsalted(event)
            return None if root is None else (Span(None, []), root, None)
        if (
            not self.context.has_seen_salt
            and self._is_last_to_continue(event)
            and (span := placer.continue_last(event))
        ):
            if event.hashes:
                self.holder.assumed_unsalted.add((event.group, event.tier))
            return span, span.keys[-1], None
        return None

    def _is_last_to_continue(self, event: Stored) -> bool:
        """Whether no later event of the batch and group has a parent that is nowhere listed."""
        for each in reversed(self.batch):
            if each is event:
                break
            if isinstance(each, Stored) and each.group == event.group and self._is_unlisted(each.parent):
                return False
        return True

    def _is_unlisted(self, block_hash: int | None) -> bool:
        if block_hash is None or self.holder.position_of(block_hash):
            return False
        return not any(isinstance(each, Stored) and block_hash in each.hashes for each in self.batch)

    def _follows_orphan(self, event: Stored) -> bool:
        """Keeps another group's event with the full-attention event that it belongs to, if that is kept."""
        holder = self.holder
        if event.parent is None or not holder.layout.has_full_group or holder.position_of(event.parent):
            return False
        # Its tokens are never read, and are most of its size.
        holder.orphans.add(replace(event, tokens=b""), event.parent, self.context.max_orphan_bytes())
        self.applied.orphaned += len(event.hashes)
        return True

    def _keep_orphan(self, event: Stored) -> None:
        """Keeps a full-attention event whose parent is unknown, and asks whether a request explains it."""
        if event.parent is None:
            return
        holder, parent = self.holder, event.parent
        prefix = self._prefix_before(event, parent)
        if prefix and (found := holder.orphans.ancestry(event.group, parent)):
            first, blocks = found
            # The request also shows what lies before the kept events that lead up to this one.
            if blocks < len(prefix):
                keys = event_keys(first.event, prefix[-blocks - 1], event.block_size)
                if keys[:1] == [prefix[-blocks]]:
                    parent, prefix = first.parent, prefix[:-blocks]
        holder.orphans.add(event, event.parent, self.context.max_orphan_bytes())
        if not prefix or holder.position_of(parent):
            self.applied.orphaned += len(event.hashes)
            return
        holder.inferred.add(parent, prefix)
        self.applied.inferred += len(prefix)
        self.applied.confirmed += prefix
        self._adopt([parent])
        holder.inferred.drop_if_unproved(parent)

    def _prefix_before(self, event: Stored, parent: int) -> list[int] | None:
        if not self.hints:
            return None
        if prefix := self.hints.inferred_prefix(self.holder, event):
            return prefix
        longer = self.holder.orphans.with_parent_block(event, parent)
        if longer and (prefix := self.hints.inferred_prefix(self.holder, longer)):
            return [*prefix, event_keys(longer, prefix[-1], event.block_size)[0]]
        return None

    def _adopt(self, hashes: Sequence[int]) -> None:
        """Applies the kept events that follow these blocks, and then the removals that came meanwhile."""
        holder = self.holder
        adopted = holder.orphans.take_children(hashes)
        named: list[Orphan] = []
        for orphan in adopted:  # The list grows as the loop finds their children.
            if not self._has_content(orphan.event):
                named.append(orphan)
            elif holder.position_of(orphan.parent):
                self._store(orphan.event, has_content=True, adopts=False)
                adopted += holder.orphans.take_children(orphan.event.hashes)
        for orphan in named:
            if holder.position_of(orphan.parent):
                self._store(orphan.event, has_content=False)
        for orphan in adopted:
            if orphan.removed:
                self._remove(Removed(orphan.removed, GPU, orphan.event.group))
