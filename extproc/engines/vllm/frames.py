"""The ZMQ messages that carry vLLM's KV events: topic, sequence number and payload."""

from collections.abc import Sequence

from extproc.engines.adapter import Frame
from extproc.engines.kv_batch import Batch, MalformedBatch, rank_of
from extproc.engines.vllm import kv_wire

_END_OF_REPLAY = (1 << 64) - 1


class VllmEvents:
    decode_batch = staticmethod(kv_wire.decode_batch)

    def read_frames(self, frames: Sequence[Frame]) -> tuple[int, Frame] | None:
        # A replayed batch has no topic frame up to vLLM 0.25, so we count from the end.
        if len(frames) < 2 or len(frames[-2]) != 8:
            return None
        return int.from_bytes(frames[-2]), frames[-1]

    def decode(self, payload: bytes) -> Batch | None:
        try:
            return self.decode_batch(payload)
        except MalformedBatch:
            return None

    def rank_of(self, payload: Frame) -> int:
        return rank_of(payload)

    def replay_request(self, start: int) -> list[bytes]:
        return [b"", start.to_bytes(8)]

    def ends_replay(self, sequence: int) -> bool:
        return sequence == _END_OF_REPLAY
