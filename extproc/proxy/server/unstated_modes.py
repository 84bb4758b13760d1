"""Works out the body modes of a proxy that does not state them, such as Envoy 1.33.

In full duplex the body follows the headers without waiting for our answer. So on a new connection we hold the
answer back for a moment, see whether a body comes, and remember that for the connection.
"""

from cachetools import FIFOCache

from extproc.proxy.protocol import BUFFERED, FULL_DUPLEX, NO_BODY, BodyModes

BODY_WAIT_SECONDS = 0.1
_WAITS_BEFORE_SURE = 3
_MAX_PEERS = 4096


class UnstatedModes:
    def __init__(self) -> None:
        self._duplex_peers: FIFOCache[str, None] = FIFOCache(_MAX_PEERS)
        self._vain_waits: FIFOCache[str, int] = FIFOCache(_MAX_PEERS)

    def is_sure(self, peer: str) -> bool:
        return peer in self._duplex_peers or self._vain_waits.get(peer, 0) >= _WAITS_BEFORE_SURE

    def note(self, peer: str, body_came: bool) -> None:
        if body_came:
            self._duplex_peers[peer] = None
        else:
            self._vain_waits[peer] = self._vain_waits.get(peer, 0) + 1

    def of(self, peer: str, sends_headers: bool) -> BodyModes:
        if peer in self._duplex_peers:
            return BodyModes(FULL_DUPLEX, FULL_DUPLEX)
        # Full duplex needs the headers, so a proxy that skips them does not use it.
        is_known = peer in self._vain_waits or not sends_headers
        return BodyModes(BUFFERED, NO_BODY if is_known else None)
