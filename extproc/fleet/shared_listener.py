"""A socket that many engines connect to, as vLLM does when its `endpoint` is a plain host and port."""

from collections.abc import Mapping
from contextlib import suppress

import zmq

from extproc import addresses
from extproc.engines.kv_batch import rank_of
from extproc.fleet.endpoint import Endpoint
from extproc.logs import fields, log


class SharedListener:
    """Finds the endpoint that sent a batch, by a topic `kv@HOST[:PORT]@MODEL` or else by its IP address."""

    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        self._endpoints = endpoints
        self.stray_batches = 0
        self._by_name: dict[str, Endpoint | None] = {}

    def refresh(self) -> None:
        self._by_name = {}
        for endpoint in self._endpoints.values():
            places = (endpoint.address, endpoint.target)
            for name in {*places, *(addresses.split(place)[0] for place in places)}:
                # A host that has two endpoints identifies neither.
                self._by_name[name] = None if name in self._by_name else endpoint

    def _find(self, topic: bytes, peer: str) -> Endpoint | None:
        named = topic.decode(errors="replace").split("@")[1:2]
        endpoint = self._by_name.get(named[0]) if named else None
        # A topic with a port names one engine for certain, even one that is not in the pool.
        if endpoint is None and not (named and named[0].rpartition(":")[2].isdigit() and ":" in named[0]):
            endpoint = self._by_name.get(peer.removeprefix("::ffff:"))
        if endpoint is None:
            if not self.stray_batches:
                log.warning(
                    "events came from outside the pool; an engine's topic should be kv@HOST:PORT@MODEL",
                    extra=fields(topic=topic[:200].decode(errors="replace"), peer=peer),
                )
            self.stray_batches += 1
        return endpoint

    def connected(self) -> None:
        """Does nothing, since the sender is not known before its first batch."""

    def receive(self, frames: list[zmq.Frame]) -> None:
        peer, descriptor = "", None
        with suppress(zmq.ZMQError):
            descriptor = int(frames[0].get(zmq.SRCFD))
            peer = str(frames[0].get("Peer-Address"))
        endpoint = self._find(frames[0].bytes, peer)
        if endpoint is None:
            return
        ranks = endpoint.ranks
        rank = ranks.get(rank_of(frames[-1].buffer) if len(ranks) > 1 else next(iter(ranks)))
        if rank is None:
            self.stray_batches += 1
        elif rank.socket is None:
            rank.subscription.descriptor = descriptor
            rank.subscription.receive(frames)

    def disconnected(self, descriptor: int) -> None:
        for endpoint in self._endpoints.values():
            for rank in endpoint.ranks.values():
                if rank.subscription.descriptor == descriptor:
                    rank.subscription.descriptor = None
                    rank.subscription.disconnected(descriptor)
