"""One cache: a data-parallel rank of an endpoint, with its cache groups and tiers."""

from collections.abc import Mapping
from dataclasses import dataclass

from scorer.events import GPU, Attention, Stored
from scorer.index.inferred import InferredPrefixes
from scorer.index.segments import HeldSegments, Segments, leading_blocks
from scorer.index.tier_blocks import TierBlocks

MAX_TIERS = 256


@dataclass(frozen=True, slots=True)
class _Group:
    attention: Attention
    block_size: int
    window: int
    on_gpu: bool

    @property
    def authority(self) -> tuple[bool, bool, int]:
        """The highest sets the holder's block size. Smaller sizes are partial blocks or side groups."""
        return self.on_gpu, self.attention is Attention.FULL, self.block_size


class Holder:
    """One KV cache. Callers may read `endpoint`, `rank`, `model`, `slot`, `block_size` and `blocks`."""

    def __init__(self, segments: Segments, slot: int, endpoint: str, rank: int, model: str | None) -> None:
        self._segments = segments
        self.slot = slot
        self.endpoint = endpoint
        self.rank = rank
        self.model = model
        self.is_removed = False
        self.block_size = 0
        """0 until an event tells."""
        self.tiers: dict[tuple[int, str], TierBlocks] = {}
        self.inferred = InferredPrefixes(segments, slot)
        self._groups: dict[int, _Group] = {}
        self.needed_groups: dict[int, _Group] = {}
        """The groups whose blocks line up with ours. The others cannot be checked."""
        self.has_full_group = False

    def __repr__(self) -> str:
        return f"Holder({self.endpoint!r}, rank={self.rank})"

    @property
    def blocks(self) -> int:
        return sum(tier_blocks.blocks for tier_blocks in self.tiers.values())

    @property
    def is_plain(self) -> bool:
        """Whether holding a prompt's leading blocks is all that a hit takes."""
        return (
            self.has_full_group
            and len(self.needed_groups) == 1
            and all(tier == GPU and group in self.needed_groups for group, tier in self.tiers)
        )

    def forget(self) -> None:
        self._drop_blocks()
        self._groups = {}
        self.needed_groups = {}
        self.has_full_group = False
        self.block_size = 0

    def learn(self, event: Stored) -> bool:
        """Notes the event's group. True if that told us something new."""
        known = self._groups.get(event.group)
        if known and known.on_gpu and known.block_size >= event.block_size:
            return False
        group = _Group(event.attention, event.block_size, event.window, event.tier == GPU)
        if not event.block_size or event.attention is Attention.UNRELATED:
            return False
        if known.authority >= group.authority if known else len(self._groups) >= MAX_TIERS:
            return False
        self._groups[event.group] = group
        block_size = max(self._groups.values(), key=lambda each: each.authority).block_size
        if block_size != self.block_size:
            self._drop_blocks()
            self.block_size = block_size
        self.needed_groups = {
            number: each for number, each in self._groups.items() if each.block_size == block_size
        }
        self.has_full_group = any(each.attention is Attention.FULL for each in self.needed_groups.values())
        return True

    def open_tier(self, group: int, tier: str) -> TierBlocks | None:
        if len(self.tiers) >= MAX_TIERS:
            return None
        tier_blocks = self.tiers[group, tier] = TierBlocks(self._segments, self.slot)
        return tier_blocks

    def position_of(self, block_hash: int) -> int | None:
        for tier_blocks in self.tiers.values():
            if position := tier_blocks.position_of(block_hash):
                return position
        return self.inferred.position_of(block_hash)

    def match(
        self, bitmaps: Mapping[HeldSegments, int], most_reusable: int, tier_weights: Mapping[str, float]
    ) -> tuple[int, float]:
        """Matched blocks, plain and weighted by tier, given which of a prompt's blocks each tier has."""
        inferred = bitmaps.get(self.inferred, 0)
        by_group = dict.fromkeys(self.needed_groups, 0)
        by_tier = {GPU: inferred}
        for (number, tier), tier_blocks in self.tiers.items():
            if number in by_group:
                by_group[number] |= bitmaps.get(tier_blocks, 0)
                if self.needed_groups[number].attention is Attention.FULL:
                    by_tier[tier] = by_tier.get(tier, 0) | bitmaps.get(tier_blocks, 0)

        limits, windows = [], []
        for number, group in self.needed_groups.items():
            if group.attention is Attention.FULL:
                limits.append(leading_blocks(by_group[number] | inferred))
            else:
                limits.append(most_reusable)
                span = -(-(group.window - 1) // self.block_size) if group.attention is Attention.WINDOW else 1
                windows.append((by_group[number], max(span, 1)))
        blocks = _longest_with_windows(min(limits, default=0), windows)

        unweighed = (1 << blocks) - 1 if self.has_full_group else 0
        lost = 0.0
        lowest = min(tier_weights.values())
        for weight, bitmap in sorted(
            ((tier_weights.get(tier, lowest), bitmap) for tier, bitmap in by_tier.items()), reverse=True
        ):
            lost += (1 - weight) * (unweighed & bitmap).bit_count()
            unweighed &= ~bitmap
        return blocks, blocks - lost

    def _drop_blocks(self) -> None:
        for held in (*self.tiers.values(), self.inferred):
            held.drop()
        self.tiers = {}
        self.inferred = InferredPrefixes(self._segments, self.slot)


def _longest_with_windows(blocks: int, windows: list[tuple[int, int]]) -> int:
    """The longest hit of at most `blocks` whose last `span` blocks are in each (bitmap, span)."""
    while True:
        before = blocks
        for bitmap, span in windows:
            blocks = (bitmap & ((1 << blocks) - 1)).bit_length()
            missing = ~bitmap & ((1 << blocks) - (1 << max(blocks - span, 0)))
            if missing:
                blocks = missing.bit_length() - 1
        if blocks == before:
            return blocks
