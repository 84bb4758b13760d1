"""One KV cache: a data-parallel rank of an endpoint, with its cache groups and tiers."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from functools import reduce
from operator import or_

from scorer.events import GPU, Attention, Stored
from scorer.index.inferred import InferredPrefixes
from scorer.index.layout import Layout, whole_chunks
from scorer.index.orphans import Orphans
from scorer.index.segments import HeldSegments, Segments, leading_blocks
from scorer.index.small_blocks import SmallBlocks
from scorer.index.sparse import SparsePlacer
from scorer.index.tier_blocks import TierBlocks
from scorer.index.tokens.cache import TokenCache
from scorer.index.tokens.tree import TokenTree

MAX_TIERS = 256
_RECENT_SALTED_PROMPTS = 256

GroupTier = tuple[int, str]


class Holder:
    """One KV cache. Callers may read `endpoint`, `rank`, `model`, `slot`, `block_size` and `blocks`."""

    def __init__(
        self, segments: Segments, tokens: TokenTree, slot: int, endpoint: str, rank: int, model: str | None
    ) -> None:
        self._segments = segments
        self._token_tree = tokens
        self.slot = slot
        self.endpoint = endpoint
        self.rank = rank
        self.model = model
        self.is_removed = False
        self.resets = 0
        """How often it was cleared. Whatever was noted of its cache at a lower count is void."""
        self.blocks = 0
        """The index brings it up to date after each change."""
        self.is_plain = False
        """Whether holding a prompt's leading blocks is all that a hit takes."""
        self.only_tier: tuple[int, TierBlocks] | None = None
        """The group and the blocks of a plain holder whose keys cover just their own block."""
        self.layout = Layout()
        self.drops_block = False
        """Whether the engine computes the last block of every hit again, as EAGLE and MTP can."""
        self.contrary_audits = 0
        """How many audits in a row have contradicted `drops_block`."""
        self.unreported_over_cap = 0
        """Blocks that were dropped to make room for another holder, until its next batch reports them."""
        self._start_empty()

    def _start_empty(self) -> None:
        self.token_cache: TokenCache | None = None
        """Where a page is one token, this takes the place of all the tables below."""
        if self.layout.is_radix and self.block_size == 1:
            self.token_cache = TokenCache(self._token_tree, self.slot, self.layout.keying)
        self.tiers: dict[GroupTier, TierBlocks] = {}
        self.small_tiers: dict[GroupTier, SmallBlocks] = {}
        self.placers: dict[int, SparsePlacer] = {}
        self.inferred = InferredPrefixes(self._segments, self.slot)
        self.orphans = Orphans()
        self.stored_since_removal = 0
        self.salted_roots: deque[int] = deque(maxlen=_RECENT_SALTED_PROMPTS)
        """The root keys of the last salted prompts that it stored on the GPU."""
        self.assumed_unsalted: set[GroupTier] = set()
        """Where it has blocks whose events could not show a salt, and which were taken to have none."""

    def __repr__(self) -> str:
        return f"Holder({self.endpoint!r}, rank={self.rank})"

    @property
    def block_size(self) -> int:
        """0 until an event tells."""
        return self.layout.keying.block_size

    @property
    def shows_hits(self) -> bool:
        """Whether the events of a prompt begin exactly where its hit ended."""
        return bool(self.only_tier) and not self.layout.is_radix and not self.drops_block

    def count_blocks(self) -> int:
        blocks = self.token_cache.blocks if self.token_cache else 0
        for tier_blocks in self.tiers.values():
            blocks += tier_blocks.blocks * tier_blocks.blocks_a_hash
        for small_blocks in self.small_tiers.values():
            blocks += small_blocks.blocks
        return blocks

    @property
    def offload_needs_tokens(self) -> bool:
        """Whether it offloads chunks of several blocks and names each by one hash, which earns no credit."""
        return any(
            each.has_placeholders
            and each.bitmaps
            and self.layout.groups[group].attention is Attention.FULL
            and not any(
                bitmap & (bitmap >> 1 | (segment.parent is None)) for segment, bitmap in each.bitmaps.items()
            )
            for (group, _), each in self.tiers.items()
        )

    def forget(self) -> None:
        self.resets += 1
        self.layout = Layout()
        self.drop_blocks()

    def drop_blocks(self) -> None:
        for held in self.tables():
            held.drop()
        self._start_empty()
        self._note_shape()

    def offload_without_removals(self) -> list[GroupTier]:
        """The offload tiers that have only ever grown. `LMCacheConnectorV1` sends no removals."""
        return [
            where
            for where, each in self.tiers.items()
            if where[1] != GPU and each.blocks and not each.has_had_removal
        ]

    def drop_tiers(self, tiers: Iterable[GroupTier]) -> None:
        for group, tier in list(tiers):
            self.tiers.pop((group, tier)).drop()
            self.assumed_unsalted.discard((group, tier))
            if tier == GPU and (placer := self.placers.pop(group, None)):
                placer.unconfirmed.drop()
        self._note_shape()

    def learn(self, event: Stored) -> None:
        """Notes the group of an event for which `layout.is_new` holds."""
        if not self.layout.learn(event):
            self.drop_blocks()
        self._note_shape()

    def _note_shape(self) -> None:
        layout = self.layout
        self.is_plain = (
            layout.has_full_group and len(layout.groups) == 1 and all(tier == GPU for _, tier in self.tiers)
        )
        self.only_tier = None
        if self.is_plain and not layout.keying.lookahead:
            for (group, _), tier_blocks in self.tiers.items():
                self.only_tier = (group, tier_blocks) if layout.groups[group].on_gpu else None

    def open_tier(self, number: int, tier: str) -> TierBlocks | SmallBlocks | None:
        if len(self.tiers) + len(self.small_tiers) >= MAX_TIERS:
            return None
        group = self.layout.groups[number]
        if group.block_size >= self.block_size:
            tier_blocks = self.tiers[number, tier] = TierBlocks(self._segments, self.slot)
            self._note_shape()
            return tier_blocks
        parts = self.block_size // group.block_size
        tail_parts = 0 if group.attention is Attention.FULL else group.needed_blocks % parts
        small_blocks = self.small_tiers[number, tier] = SmallBlocks(
            self._segments, self.slot, parts, tail_parts
        )
        return small_blocks

    def position_of(self, block_hash: int) -> int | None:
        for tier_blocks in self.tiers.values():
            if position := tier_blocks.position_of(block_hash):
                return position
        return self.inferred.position_of(block_hash)

    def tables(self) -> list[HeldSegments]:
        """All that have bitmaps, which `match` reads."""
        if self.token_cache:
            return [*self.token_cache.tiers.values()]
        tables = [self.inferred, *self.tiers.values()]
        for small_blocks in self.small_tiers.values():
            tables += small_blocks.whole, small_blocks.tails
        return tables + [placer.unconfirmed for placer in self.placers.values()]

    def shape(self) -> Hashable:
        """All else that `match` reads. Holders of one shape have their `tables` in the same order."""
        if self.token_cache:
            return tuple(self.token_cache.tiers)
        return (
            self.drops_block,
            tuple(self.layout.groups.items()),
            tuple([(where, each.chunk_blocks) for where, each in self.tiers.items()]),
            tuple([(where, each.cannot_be_checked) for where, each in self.small_tiers.items()]),
            len(self.placers),
        )

    def match(
        self,
        bitmaps: Mapping[HeldSegments, int],
        depth: int,
        prompt_tokens: int,
        tier_weights: Mapping[str, float],
    ) -> tuple[int, float]:
        """The hit in blocks, plain and weighted by tier, from bitmaps over the first `depth` blocks."""
        if self.token_cache:
            by_tier = {name: bitmaps.get(tier, 0) for name, tier in self.token_cache.tiers.items()}
            tokens = leading_blocks(reduce(or_, by_tier.values()))
            return tokens, tokens - _lost_to_slow_tiers(tokens, by_tier, tier_weights)
        groups, size = self.layout.groups, self.block_size
        inferred = bitmaps.get(self.inferred, 0)
        whole, tails = dict.fromkeys(groups, 0), dict.fromkeys(groups, 0)
        by_tier = {GPU: inferred}
        for (number, tier), tier_blocks in self.tiers.items():
            bitmap = whole_chunks(bitmaps.get(tier_blocks, 0), tier_blocks.chunk_blocks)
            whole[number] |= bitmap
            if groups[number].attention is Attention.FULL:
                by_tier[tier] = by_tier.get(tier, 0) | bitmap
        for (number, tier), small_blocks in self.small_tiers.items():
            if tier == GPU and small_blocks.cannot_be_checked:
                whole[number] = tails[number] = -1
            whole[number] |= bitmaps.get(small_blocks.whole, 0)
            tails[number] |= bitmaps.get(small_blocks.tails, 0)

        longest, ruled_out = depth, 0
        for number, group in groups.items():
            if group.attention is Attention.FULL:
                longest = min(longest, leading_blocks((whole[number] | inferred) & ((1 << depth) - 1)))
            else:
                ruled_out |= group.ruled_out(size, whole[number], tails[number], depth, self.drops_block)
        if self.drops_block and any(each.attention is not Attention.STATE for each in groups.values()):
            # With several groups, vLLM lets the dropped block be the one that ends the prompt.
            longest = max(0, min(longest, (prompt_tokens - (len(groups) == 1)) // size) - 1)
        if ruled_out:
            longest = min(longest, (prompt_tokens - 1) // size)
        blocks = (((1 << longest) - 1) & ~ruled_out).bit_length()
        if blocks and any(
            bitmaps.get(each.unconfirmed, 0) >> (blocks - 1) & 1 for each in self.placers.values()
        ):
            blocks -= 1
        if len(by_tier) == 1:
            return blocks, blocks
        return blocks, blocks - _lost_to_slow_tiers(blocks, by_tier, tier_weights)


def _lost_to_slow_tiers(blocks: int, by_tier: Mapping[str, int], tier_weights: Mapping[str, float]) -> float:
    """Each block counts in the fastest tier that has it. A tier with no weight of its own gets the lowest."""
    unweighed = (1 << blocks) - 1
    lost = 0.0
    lowest = min(tier_weights.values())
    weighted = [(tier_weights.get(tier, lowest), bitmap) for tier, bitmap in by_tier.items()]
    for weight, bitmap in sorted(weighted, reverse=True):
        lost += (1 - weight) * (unweighed & bitmap).bit_count()
        unweighed &= ~bitmap
    return lost
