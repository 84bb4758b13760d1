"""Stores that a model's engines share. Only the engine that wrote a block announces it, but all can load it.

Events name no store, so a model has one for each tier. Its blocks stay filed under their writers, and are
forgotten with them.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from scorer.events import GPU
from scorer.index.holder import Holder
from scorer.index.segments import HeldSegments, Path, Segments
from scorer.match import Level

REMOTE = "remote "
"""Begins the name of a tier whose events say that it is shared."""


@dataclass(slots=True)
class Store:
    sample: Holder
    """One of its writers, whose cache groups stand for all."""
    readers: int = 0
    tables: dict[int, HeldSegments] = field(default_factory=dict)
    """By the `id` of each writer's table, the sample's table of the same group."""

    def hit(self, tree: Segments, path: Path, tokens: int, weights: Mapping[str, float]) -> tuple[int, float]:
        """What an engine with an empty cache could load, as `Holder.match` gives it."""
        bitmaps, depth = dict.fromkeys(self.tables.values(), 0), 0
        for segment, passed in path:
            for key in self.tables.keys() & segment.held_by:
                bitmap = tree.held_by_id[key].bitmaps[segment]
                bitmaps[self.tables[key]] |= (bitmap & ((1 << passed) - 1)) << depth
            depth += passed
        return self.sample.match(bitmaps, depth, tokens, weights)


def stores_of(holders: list[Holder], silent: int, shared_tiers: Collection[str]) -> list[Store]:
    """All read the `shared_tiers`. A remote tier is read by its writers, and by those still `silent`."""
    stores: dict[str, Store] = {}
    every = sum(1 << holder.slot for holder in holders)
    for holder in sorted(holders, key=lambda each: -len(each.tiers)):
        for (group, tier), table in holder.tiers.items():
            if tier != GPU and (tier in shared_tiers or tier.startswith(REMOTE)):
                store = stores.setdefault(tier, Store(holder, silent))
                store.readers |= every if tier in shared_tiers else 1 << holder.slot
                store.tables[id(table)] = store.sample.tiers.get((group, tier), table)
    return list(stores.values())


def lengthened(levels: list[Level], stored: Level) -> Iterator[Level]:
    """The levels, once the holders of `stored` can load from there what they lack."""
    unmatched = stored.mask
    for level in levels:
        unmatched &= ~level.mask
        gaining = level.mask & stored.mask if level.blocks < stored.blocks else 0
        if gaining:
            weighted = level.weighted_blocks + stored.weighted_blocks * (1 - level.blocks / stored.blocks)
            yield replace(stored, mask=gaining, weighted_blocks=weighted)
        if gaining != level.mask:
            yield replace(level, mask=level.mask ^ gaining)
    if unmatched:
        yield replace(stored, mask=unmatched)
