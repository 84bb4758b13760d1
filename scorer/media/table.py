"""The media items that we have seen an engine expand, so that the next prompt with one can be matched.

An engine replaces an item's marker with a run of ids, and hashes an identifier of its own with them. The
table maps a request's fingerprint of the item to a hash of that identifier and to the run. It holds no
media and no URL. Many items have the same run, which is stored once.

Some models merge the run's first or last id with the text beside it, as Gemma 3 does with newlines. Such a
run is kept under the id of the text that it swallows, and is used only beside that id.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from scorer.index.keys import TOKEN_BYTES, marked
from scorer.request import MediaItem, Prompt, Request, TokenIds

_MAX_ITEMS = 100_000
_MAX_RUN_BYTES = 32 << 20
_MAX_RUNS_AN_ITEM = 8
# This stands for an item's length until one of the model's is known.
_ASSUMED_TOKENS = 500

Swallowed = tuple[int | None, int | None]
"""The last id of the text before a run and the first of the text after it, where the run replaces them."""


class MediaRun(NamedTuple):
    """The ids that stand between the text before an item and the text after it."""

    ids: bytes
    start: int
    """Where among them the engine's range for the item starts."""
    is_whole: bool
    """False if the engine has announced only its first blocks."""


class Placed(NamedTuple):
    """An item in a prompt: its mark, and how far it is known to reach."""

    mark: int
    end: int


@dataclass(slots=True)
class Expansion:
    """A prompt's ids as the engine has them, as far as they are known."""

    ids: TokenIds
    items: dict[int, Placed]
    """By the position at which each starts, in order."""
    whole_items: int

    def marked(self) -> TokenIds:
        return marked(self.ids, [(start, each.mark) for start, each in self.items.items()])


@dataclass(slots=True)
class _Item:
    mark: int
    runs: dict[Swallowed, MediaRun] = field(default_factory=dict)


class MediaTable:
    def __init__(self) -> None:
        self._items: OrderedDict[tuple[str, int], _Item] = OrderedDict()
        self._runs: dict[MediaRun, MediaRun] = {}
        self._users: Counter[MediaRun] = Counter()
        self._run_bytes = 0
        self._usual_tokens: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._items)

    def usual_tokens(self, model: str) -> int:
        """What to expect of an item that is not known."""
        return round(self._usual_tokens.get(model, _ASSUMED_TOKENS))

    def spliced(self, request: Request) -> Request:
        """The request with the ids of its known items, as far as we know them now. It changes nothing."""
        if not request.readings and not any(prompt.media for prompt in request.prompts):
            return request
        return replace(
            request,
            prompts=tuple(self.spliced_prompt(request.model, each) for each in request.prompts),
            readings=tuple((mask, each and self.spliced(each)) for mask, each in request.readings),
        )

    def spliced_prompt(self, model: str, prompt: Prompt) -> Prompt:
        """Extends the exact ids through the known items, and estimates the rest again."""
        if not prompt.media:
            return prompt
        expansion = self.expand(model, prompt.head, prompt.media)
        if not expansion.items and prompt.before_media is None and model not in self._usual_tokens:
            return prompt
        rest = prompt.media[expansion.whole_items :]
        unknown_tokens = sum([len(each.following) for each in rest])
        if rest:
            partly_known = list(expansion.items)[expansion.whole_items :]
            known = len(expansion.ids) - partly_known[0] if partly_known else 0
            unknown_tokens += max(1, self.usual_tokens(model) - known)
            unknown_tokens += (len(rest) - 1) * self.usual_tokens(model)
        return Prompt(expansion.marked(), unknown_tokens, prompt.media, prompt.head)

    def expand(self, model: str, text: TokenIds, media: Sequence[MediaItem]) -> Expansion:
        """The ids of `text` and then `media`, up to the first item that is not wholly known."""
        pieces: list[TokenIds] = []
        items: dict[int, Placed] = {}
        length = whole_items = 0
        for each in media:
            found = self._find((model, each.fingerprint), text, each.following)
            if found is None:
                break
            mark, (before, after), run = found
            pieces += text[:-1] if before is not None else text, np.frombuffer(run.ids, np.uint32)
            first = length + len(pieces[-2])
            length = first + len(pieces[-1])
            items[first + run.start] = Placed(mark, length)
            if not run.is_whole:
                return Expansion(np.concatenate(pieces), items, whole_items)
            text = each.following[1:] if after is not None else each.following
            whole_items += 1
        return Expansion(np.concatenate([*pieces, text]), items, whole_items)

    def learn(self, model: str, fingerprint: int, mark: int, swallowed: Swallowed, run: MediaRun) -> None:
        """Notes what an engine made of an item. A new mark means that its URL has new content."""
        key = model, fingerprint
        if key in self._items and self._items[key].mark != mark:
            self._drop(key)
        item = self._items.setdefault(key, _Item(mark))
        if (known := item.runs.get(swallowed)) and (
            known == run or (not run.is_whole and known.ids.startswith(run.ids))
        ):
            return
        if known or len(item.runs) == _MAX_RUNS_AN_ITEM:
            self._release(item.runs.pop(swallowed if known else next(iter(item.runs))))
        if run not in self._runs:
            self._run_bytes += len(run.ids)
        item.runs[swallowed] = self._runs.setdefault(run, run)
        self._users[run] += 1
        if run.is_whole:
            tokens = len(run.ids) // TOKEN_BYTES
            usual = self._usual_tokens.get(model, tokens)
            self._usual_tokens[model] = usual + (tokens - usual) / 16
        while len(self._items) > _MAX_ITEMS or self._run_bytes > _MAX_RUN_BYTES:
            self._drop(next(iter(self._items)))

    def forget(self, model: str, fingerprints: Iterable[int]) -> None:
        """Drops items, as when an audit shows that a prompt with them has another length."""
        for fingerprint in fingerprints:
            if (model, fingerprint) in self._items:
                self._drop((model, fingerprint))

    def _find(
        self, key: tuple[str, int], before: TokenIds, after: TokenIds
    ) -> tuple[int, Swallowed, MediaRun] | None:
        if (item := self._items.get(key)) is None:
            return None
        self._items.move_to_end(key)
        last = int(before[-1]) if len(before) else None
        first = int(after[0]) if len(after) else None
        for swallowed in ((last, first), (last, None), (None, first), (None, None)):
            if run := item.runs.get(swallowed):
                return item.mark, swallowed, run
        return None

    def _drop(self, key: tuple[str, int]) -> None:
        for run in self._items.pop(key).runs.values():
            self._release(run)

    def _release(self, run: MediaRun) -> None:
        self._users[run] -= 1
        if not self._users[run]:
            del self._users[run], self._runs[run]
            self._run_bytes -= len(run.ids)
