"""Puts one rank's event batches in order, and applies them to the index. It does no I/O and has no clock.

Each batch has a sequence number, and the stream knows which one comes next:

- A higher number is a gap. If the engine has a replay socket, the stream starts a catch-up: it holds live
  batches back while the missing ones are fetched, and then applies what it held.
- A gap that stays may hide a removal, so all of the rank's blocks are forgotten. A batch with a removal that
  cannot be read counts as a gap.
- A number that falls back, or a dropped connection, means that the engine may have restarted. Its blocks are
  forgotten, and the count starts again at 0.
- Events that `Health` finds overdue are fetched by replay. If none comes, its blocks are forgotten.

`Subscription` feeds it from the sockets, and fetches the replays that it asks for.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from extproc.engines.kv_batch import Decode, MalformedBatch
from extproc.logs import at_most_every, log
from scorer import Holder, Router

_MAX_HELD_BATCHES = 2000
_MAX_HELD_BYTES = 64 << 20
_REPLAY_PAUSE_SECONDS = 10.0
_QUIET_SECONDS = 1.0
_STALL_SECONDS = 4.0


def zeros(*labels: str) -> dict[str, int]:
    """A metric series that starts at 0 shows its first rise."""
    return dict.fromkeys(labels, 0)


@dataclass(slots=True)
class EventCounters:
    """What has happened to one endpoint's events."""

    events: dict[str, int] = field(
        default_factory=lambda: zeros("stored", "removed", "cleared", "unknown", "malformed")
    )
    gaps: dict[str, int] = field(default_factory=lambda: zeros("replayed", "lost", "joined_late"))
    resets: dict[str, int] = field(
        default_factory=lambda: zeros("disconnected", "restarted", "lost_events", "stalled", "model_changed")
    )
    batches: int = 0
    replay_failures: int = 0
    event_lag: float = 0.0
    orphaned_blocks: int = 0
    inferred_blocks: int = 0
    over_cap_blocks: int = 0


class Received(NamedTuple):
    """A stream's running totals, by which its rank's health tells whether events are missing."""

    batches: int = 0
    stored_tokens: int = 0
    restarts: int = 0
    is_garbled: bool = False
    """Whether a message that may have been a batch could not be read, and no batch has come since."""
    block_size: int = 0
    is_radix: bool = False


class ReplayEnd(Enum):
    WHOLE = auto()
    SKIPPED_A_BATCH = auto()
    SILENT = auto()


@dataclass(slots=True, eq=False)
class CatchUp:
    """One attempt to fill a gap, which may take several replays."""

    held: deque[tuple[int, bytes]] = field(default_factory=deque)
    """The live batches that arrived meanwhile, with their sequence numbers."""
    held_bytes: int = 0
    asked_from: int | None = None
    is_replayed: bool = False
    got_batches: bool = False

    def hold(self, sequence: int, payload: bytes) -> None:
        self.held.append((sequence, payload))
        self.held_bytes += len(payload)
        while len(self.held) > _MAX_HELD_BATCHES or self.held_bytes > _MAX_HELD_BYTES:
            self.take()

    def take(self) -> tuple[int, bytes]:
        sequence, payload = self.held.popleft()
        self.held_bytes -= len(payload)
        return sequence, payload


@dataclass(eq=False)
class EventStream:
    _router: Router
    _holder: Holder
    counters: EventCounters
    _decode: Decode
    _on_restart: Callable[[], None]
    is_connected: bool = False
    replay_url: str | None = None
    catch_up: CatchUp | None = None
    live_sent_at: float | None = None
    """When the engine sent the last live batch that was applied, in Unix seconds on its own clock."""

    def __post_init__(self) -> None:
        self._replay_from = 0.0
        self._next = 0
        self._last_live = -1
        self._joined_late = False
        self._active_at: float | None = None
        self._batches = self._stored_tokens = self._restarts = 0
        self._is_garbled = False
        self._wait = self._earlier_waits = 0.0

    @property
    def received(self) -> Received:
        holder = self._holder
        counts = self._batches, self._stored_tokens, self._restarts
        return Received(*counts, self._is_garbled, holder.block_size, holder.layout.is_radix)

    def use_replay(self, url: str | None, now: float) -> None:
        if url != self.replay_url:
            self.replay_url, self._replay_from = url, 0.0
            if url and self._joined_late:
                # The engine's buffer may hold what came before the batches that we saw.
                self._router.clear(self._holder)
                self._rewind()
            self._start_catch_up(now)

    def start_over(self, reason: str, now: float) -> None:
        """Forgets the blocks, and replays all that the engine still has."""
        if self._holder.blocks:
            self._forget(reason)
        self._rewind()
        self._start_catch_up(now)

    def connected(self, now: float) -> None:
        self.is_connected = True
        self._replay_from = 0.0
        self._start_catch_up(now)

    def disconnected(self) -> None:
        """An engine that restarts and stays idle gives no other sign of the restart."""
        self.is_connected = False
        self._reset("disconnected")

    def receive(self, sequence: int, payload: bytes, now: float) -> None:
        """Takes a live batch."""
        self.is_connected = True
        if sequence <= self._last_live:
            self._reset("restarted")
        self._last_live = sequence
        self._active_at, self._wait, self._earlier_waits = now, 0.0, 0.0
        if sequence > self._next:
            self._start_catch_up(now)
        if self.catch_up:
            self.catch_up.hold(sequence, payload)
        else:
            self._apply(sequence, payload, now, is_live=True)

    def receive_unreadable(self) -> None:
        """Takes a live message that has no sequence number. It may have been a batch."""
        self.counters.events["malformed"] += 1
        self._is_garbled = True

    def expect_events(self, now: float) -> None:
        """A request has ended, and its new blocks have not been announced."""
        if self._active_at is None:
            self._active_at = now

    def settle(self, overdue_seconds: float, now: float) -> bool:
        """Call it after each poll. Returns True if the connection is open but passes no events."""
        # A lost last batch leaves no gap, so we ask for it once activity has ended.
        if self._active_at is not None and now - self._active_at > _QUIET_SECONDS:
            self._active_at = None
            if self.is_connected:
                self._start_catch_up(now)
        has_asked, self._wait = self._wait > _QUIET_SECONDS, overdue_seconds
        if overdue_seconds <= _QUIET_SECONDS:
            return False
        if not has_asked:
            self._start_catch_up(now)
        is_stuck = self._is_connection_stuck(overdue_seconds)
        if overdue_seconds > _STALL_SECONDS and not self.catch_up:
            self._restarts += 1
            self._end_wait()
            # The engine may also have restarted unseen, so the count starts again.
            self._last_live = -1
            self.start_over("stalled", now)
        return is_stuck

    def next_replay(self) -> int | None:
        """Returns the number to ask the engine for, or None once another replay would bring nothing."""
        catch_up = self.catch_up
        if catch_up is None or catch_up.is_replayed or catch_up.asked_from == self._next:
            return None
        catch_up.asked_from = self._next
        return self._next

    def replayed(self, sequence: int, payload: bytes, now: float) -> bool:
        """Takes a replayed batch. Returns False if the replay skipped one, and so must be asked for again."""
        assert self.catch_up
        if self._next == self.catch_up.asked_from:
            if sequence == self._next and (sequence or self.catch_up.held):
                self.counters.gaps["replayed"] += 1
        elif sequence > self._next:
            return False
        self.catch_up.got_batches = True
        self._apply(sequence, payload, now, is_live=False)
        return True

    def replay_ended(self, end: ReplayEnd, now: float) -> None:
        catch_up = self.catch_up
        assert catch_up
        if end is ReplayEnd.WHOLE:
            catch_up.is_replayed = not (catch_up.held and catch_up.held[0][0] > self._next)
        elif end is ReplayEnd.SILENT and self._next == catch_up.asked_from:
            if catch_up.got_batches:
                # The answer broke off twice at the same batch, which may be too large to receive. Skip it.
                self.counters.gaps["lost"] += 1
                self._forget("lost_events")
                self._next, catch_up.got_batches = self._next + 1, False
                return
            self._replay_from = now + _REPLAY_PAUSE_SECONDS
            if self.is_connected:
                self.counters.replay_failures += 1

    def apply_held(self, now: float) -> bool:
        """Applies one held batch. Returns False, and ends the catch-up, when none is left."""
        if self.catch_up and self.catch_up.held:
            self._apply(*self.catch_up.take(), now, is_live=True)
            return True
        self.catch_up = None
        return False

    def _start_catch_up(self, now: float) -> None:
        if self.replay_url and not self.catch_up and now >= self._replay_from:
            self.catch_up = CatchUp()

    def _is_connection_stuck(self, overdue_seconds: float) -> bool:
        """Replays may end each wait for events, so this adds up the waits since the last live batch."""
        if not self.is_connected or self._earlier_waits + overdue_seconds <= _STALL_SECONDS:
            return False
        self._earlier_waits = -overdue_seconds
        return True

    def _end_wait(self) -> None:
        self._wait, self._earlier_waits, self._is_garbled = 0.0, self._earlier_waits + self._wait, False

    def _rewind(self) -> None:
        self.catch_up = None
        self._next, self._joined_late = 0, False

    def _reset(self, reason: str) -> None:
        self.catch_up = None
        if self._next:
            self._forget(reason)
        self._next, self._last_live, self._replay_from = 0, -1, 0.0
        self._restarts += 1
        self._end_wait()
        self._on_restart()

    def _forget(self, reason: str) -> None:
        holder = self._holder
        self.counters.resets[reason] += 1
        log.warning(
            "forgot an endpoint's blocks, and will learn them again",
            extra=at_most_every(10, holder.slot, endpoint=holder.endpoint, rank=holder.rank, reason=reason),
        )
        self._router.clear(holder)

    def _apply(self, sequence: int, payload: bytes, now: float, is_live: bool) -> None:
        counters = self.counters
        if sequence < self._next:
            return
        if sequence > self._next:
            counters.gaps["lost" if self._next else "joined_late"] += 1
            if self._next:
                self._forget("lost_events")
            self._joined_late = is_live
        self._next = sequence
        try:
            batch = self._decode(payload)
        except MalformedBatch:
            batch = None
        is_lost = batch is None or batch.lost_removal
        if is_lost and is_live and not self.catch_up:
            # The engine's own copy may be sound.
            self._start_catch_up(now)
            if self.catch_up:
                self.catch_up.hold(sequence, payload)
                return
        self._next = sequence + 1
        counters.batches += 1
        self._batches += 1
        self._end_wait()
        for kind, count in (batch.counts if batch else {"malformed": 1}).items():
            counters.events[kind] += count
        if batch is None or is_lost:
            # The rest of the batch is left out too, since the unread removal may name its blocks.
            counters.gaps["lost"] += 1
            self._forget("lost_events")
            return
        self._stored_tokens += batch.stored_tokens
        if is_live:
            self.live_sent_at = batch.sent_at
        applied = self._router.apply(self._holder, batch.events, now)
        counters.orphaned_blocks += applied.orphaned
        counters.inferred_blocks += applied.inferred
        if applied.over_cap:
            log.warning(
                "the index is full, so new blocks count as not cached; raise max_index_blocks",
                extra=at_most_every(3600, max_index_blocks=self._router.index.max_blocks),
            )
        counters.over_cap_blocks += applied.over_cap
