"""A cache with a bound in bytes, for the work that prompts share."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import Cache, LRUCache

CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 800  # An entry's share of the tables, and the headers of its objects.

_Value = TypeVar("_Value")


class ByteCache(Generic[_Value]):
    """Evicts the least recently used entry. It is safe to use from several threads."""

    def __init__(self, max_bytes: int = CACHE_BYTES) -> None:
        self._entries: LRUCache[Hashable, tuple[_Value, int]] = LRUCache(max_bytes, itemgetter(1))
        self._lock = threading.Lock()

    @property
    def bytes(self) -> float:
        return self._entries.currsize

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, fits: Callable[[_Value], bool] | None = None) -> _Value | None:
        """An entry that `fits` refuses is not returned, and does not count as used."""
        if key not in self._entries:
            return None
        with self._lock, suppress(KeyError):
            if fits is None or fits(Cache.__getitem__(self._entries, key)[0]):
                return self._entries[key][0]
        return None

    def keep(self, key: Hashable, value: _Value, size: int) -> None:
        """`size` covers the texts of the key and the value. No entry may take over a quarter of the cache."""
        size += _ENTRY_BYTES
        if size <= self._entries.maxsize // 4:
            with self._lock:
                self._entries[key] = value, size
