"""vLLM's scheduler: continuous batching, chunked prefill and preemption over one block cache.

No I/O and no clock. The caller submits jobs, and calls `finish_step` when its own clock reaches `due`.

Decoding jobs all gain one token a step, so none is visited on each step. A heap says at which step a job
next fills a block, needs one, or ends, and the steps in between pass as one run.

A job that pulls its prompt from a prefiller holds its blocks and counts as waiting, while steps go on. Its
blocks are announced when the transfer has ended, and it then computes only the prompt's last token. A job
that loads blocks from the CPU tier waits in the same way.
"""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections import deque
from heapq import heappop, heappush

from fleetsim.engine.block_cache import BlockCache
from fleetsim.engine.host_cache import HostCache
from fleetsim.engine.job import EngineSettings, Job, Step
from fleetsim.engine.window_cache import WindowCache
from scorer.events import Attention, Cleared, Event, MediaRange, Removed, Stored

_WINDOW_GROUP = 1


class Engine:
    def __init__(self, settings: EngineSettings, longest_run_s: float = math.inf) -> None:
        """`longest_run_s` is for a caller that streams tokens. It changes no outcome."""
        self.settings = settings
        self.cache = BlockCache(settings.num_blocks)
        self.host = HostCache(settings.host_tokens // settings.block_size) if settings.host_tokens else None
        self.windows = None
        if settings.window:
            self.windows = WindowCache(
                settings.window, settings.window_block_size, settings.block_size, settings.window_blocks
            )
        self.due = math.inf
        """When the present step ends. Infinite while idle."""
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, None] = {}
        self.prompt_tokens = self.cached_tokens = self.output_tokens = self.preemptions = 0
        self.finished_requests = 0
        self.computed_tokens = self.pulled_tokens = 0
        """Tokens that it prefilled, also again after a preemption, and tokens that it pulled instead."""
        self.loaded_tokens = 0
        """The part of `cached_tokens` that came from the CPU tier."""
        self._pulling: dict[Job, float] = {}
        """When each job's transfer ends, the earliest first."""
        self._pulled: list[Job] = []
        self._kept: set[Job] = set()
        self._longest_run_s = longest_run_s
        self._prefilling: list[Job] = []
        self._decoding = 0
        self._origins = 0  # Summed over decoding jobs, to give their context in O(1).
        self._positions = 0.0  # Summed over the prompt tokens of the step that is being planned.
        self._block_edges: list[tuple[int, int, Job]] = []
        self._ends: list[tuple[int, int, Job]] = []
        self._turns = itertools.count()
        self._events: list[Event] = []
        self._steps = 0
        self._run_start = self._first_step_s = self._growth_s = 0.0
        self._run_steps = 0

    @property
    def kv_usage(self) -> float:
        return 1 - self.cache.free / self.cache.capacity

    @property
    def num_pulling(self) -> int:
        return len(self._pulling)

    @property
    def num_waiting(self) -> int:
        return len(self.waiting) + self.num_pulling

    @property
    def longest_job(self) -> int:
        return self.cache.capacity * self.settings.block_size

    def steps_at(self, now: float) -> int:
        """How many steps have ended, also in the middle of a run of decode steps."""
        return self._steps + bisect_right(range(1, self._run_steps), now, key=self._time_after)

    def output_tokens_at(self, now: float) -> int:
        return self.output_tokens + (self.steps_at(now) - self._steps) * self._decoding

    def generated(self, job: Job) -> int:
        return job.generated if job.turn < 0 else self._steps - job.origin + 1 - job.prompt_length

    def submit(self, job: Job, now: float) -> None:
        if len(job.tokens) > self.longest_job:
            raise ValueError(f"{len(job.tokens)} tokens do not fit in a cache of {self.longest_job}")
        self.waiting.append(job)
        if self._run_steps:
            self._cut_run(now)
        else:
            self._schedule(now)

    def abort(self, job: Job, now: float) -> None:
        """Does nothing to a job that has finished."""
        if job in self.running:
            if job.turn >= 0:
                self.output_tokens += self.steps_at(now) - self._steps
            self._stop(job)
        elif job in self.waiting:
            self.waiting.remove(job)
        elif self._pulling.pop(job, None) is not None:
            self._release(job)
        else:
            return
        self._cut_run(now)

    def free(self, job: Job, now: float) -> None:
        """Gives up the blocks that a finished prefill leg has kept. Does nothing to any other job."""
        if job in self._kept:
            self._kept.remove(job)
            self._release(job)
            self._cut_run(now)

    def reset_cache(self) -> bool:
        """As in vLLM, the event waits for the next step."""
        if not self.cache.reset():
            return False
        if self.windows:
            self.windows.reset()
        if self.host:
            self.host.blocks.clear()
        self._events.append(Cleared())
        return True

    def finish_step(self) -> Step:
        """Move to the time `due`, and begin the next step there."""
        self._steps += self._run_steps
        self.output_tokens += self._run_steps * self._decoding
        step = Step(self._events, [], [])
        self._events = []
        for job in [job for job in self._prefilling if job.computed == job.prompt_length + job.generated]:
            if not job.generated:
                step.started.append(job)
            self._begin_decoding(job)
        while self._ends and self._ends[0][0] <= self._steps:
            _, turn, job = heappop(self._ends)
            if job.turn == turn:
                self._stop(job, job.keeps_blocks)
                step.finished.append(job)
                self.finished_requests += 1
        self._schedule(self.due)
        if self._pulled:
            step.pulled, self._pulled = self._pulled, []
        return step

    def _schedule(self, now: float) -> None:
        settings = self.settings
        preemptions = self.preemptions
        self._positions = 0
        self._cross_block_edges()
        if self._pulling:
            self._end_pulls(now)
        room = budget = settings.max_step_tokens - self._decoding
        for job in list(self._prefilling):
            if budget > 0 and job in self.running:
                budget -= self._prefill(job, budget)
        # vLLM admits nothing in a step that had to preempt.
        while self.waiting and budget > 0 and preemptions == self.preemptions and (new := self._admit(now)):
            if new in self.running:
                budget -= self._prefill(new, budget)
        if not self.running and not self.waiting:
            self.due, self._run_steps = next(iter(self._pulling.values()), math.inf), 0
            return

        context = self._decoding * self._steps - self._origins
        self._run_start = now
        self._first_step_s = settings.step_seconds(room - budget, self._positions, self._decoding, context)
        self._growth_s = self._decoding * settings.context_s
        self._run_steps = 1
        if self._decoding and not (self._prefilling or self._events or preemptions < self.preemptions):
            self._run_steps = min(self._block_edges[0][0], self._ends[0][0]) - self._steps
            if self._run_steps * self._first_step_s > self._longest_run_s:
                self._run_steps = max(1, int(self._longest_run_s / self._first_step_s))
        self.due = self._time_after(self._run_steps)
        if self._pulling:
            self._cut_run(next(iter(self._pulling.values())))

    def _time_after(self, steps: int) -> float:
        return self._run_start + steps * (self._first_step_s + self._growth_s * (steps - 1) / 2)

    def _cut_run(self, now: float) -> None:
        """End a run of decode steps with the step that is under way."""
        if self._run_steps:
            self._run_steps = 1 + bisect_left(range(1, self._run_steps), now, key=self._time_after)
            self.due = self._time_after(self._run_steps)

    def _admit(self, now: float) -> Job | None:
        """Start the first waiting job, if the whole of its prompt fits."""
        if len(self.running) + len(self._pulling) >= self.settings.max_running:
            return None
        job, size = self.waiting[0], self.settings.block_size
        length = job.prompt_length + job.generated
        # The last token is always computed, as its logits give the next.
        hit = self.cache.find(job.hashes[: (length - 1) // size]) if job.reads_cache else []
        if self.settings.drops_last_block:
            del hit[-1:]
        if self.windows:
            job.shared_blocks = len(hit)
            del hit[self.windows.longest_hit(job.window_hashes, len(hit)) :]
        if -(-length // size) - sum(block.users > 0 for block in hit) > self.cache.free:
            return None
        self.waiting.popleft()
        self.cache.hold(hit)
        job.blocks, job.computed = hit, len(hit) * size
        is_first_run = job.cached_tokens is None
        is_pulled = is_first_run and job.remote_tokens
        if self.host and job.reads_cache and not is_pulled:
            reusable = job.hashes[: (job.prompt_length - 1) // size]
            job.loading_tokens = self.host.count_leading(reusable[len(hit) :]) * size
            self.host.touch(reusable)
        if is_first_run:
            job.cached_tokens = job.computed + job.loading_tokens
            self.prompt_tokens += job.prompt_length
            self.cached_tokens += job.cached_tokens
            self.loaded_tokens += job.loading_tokens
        if job.reannounces and hit:
            self._announce(job, 0, len(hit))
        if is_pulled:
            job.pulled_tokens = max(0, min(job.remote_tokens, job.prompt_length) - job.computed)
            self._begin_pull(job, job.pulled_tokens, self.settings.transfer_rate, now)
        elif job.loading_tokens:
            self._begin_pull(job, job.loading_tokens, self.settings.host_rate, now)
        else:
            self.running[job] = None
            self._prefilling.append(job)
        return job

    def _begin_pull(self, job: Job, tokens: int, rate: float, now: float) -> None:
        job.unsealed = -(-tokens // self.settings.block_size)
        if evicted := self.cache.take(job.unsealed):
            self._events.append(Removed(evicted))
        link_free_at = max(now, next(reversed(self._pulling.values()), now))
        self._pulling[job] = link_free_at + tokens / rate

    def _end_pulls(self, now: float) -> None:
        for job in [job for job, ends_at in self._pulling.items() if ends_at <= now]:
            del self._pulling[job]
            self.running[job] = None
            self._prefilling.append(job)
            end = job.computed + (job.loading_tokens or job.pulled_tokens)
            self._extend(job, end)
            job.computed = min(end, job.prompt_length - 1)
            if not job.loading_tokens:
                self.pulled_tokens += job.pulled_tokens
                self._pulled.append(job)
            job.loading_tokens = 0

    def _prefill(self, job: Job, budget: int) -> int:
        chunk = min(budget, job.prompt_length + job.generated - job.computed)
        if not self._extend(job, job.computed + chunk):
            return 0
        self._positions += chunk * (job.computed + chunk / 2)
        job.computed += chunk
        self.computed_tokens += chunk
        if self.host:
            computed = min(job.computed, job.prompt_length) // self.settings.block_size
            self._events += self.host.store(job.hashes[:computed])
        return chunk

    def _extend(self, job: Job, length: int) -> bool:
        """Give the job blocks for `length` tokens. False if it was itself preempted to make room."""
        size = self.settings.block_size
        needed = -(-length // size) - len(job.blocks) - job.unsealed
        while needed > self.cache.free:
            youngest = next(reversed(self.running))
            self._stop(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is job:
                return False
        if needed and (evicted := self.cache.take(needed)):
            self._events.append(Removed(evicted))
        job.unsealed += needed
        self._seal(job, length // size)
        return True

    def _seal(self, job: Job, full: int) -> None:
        """Makes the job's first `full` blocks available to others, and announces the new ones."""
        if full > (sealed := len(job.blocks)):
            job.unsealed -= full - sealed
            job.blocks += self.cache.seal(job.hashes[sealed:full])
            if self.windows:
                self._store_windows(self.windows, job, sealed, full)
            self._announce(job, sealed, full)

    def _store_windows(self, windows: WindowCache, job: Job, first: int, end: int) -> None:
        """Its event has all the tokens of the full blocks `first` to `end`, but only the kept hashes."""
        settings = self.settings
        kept = windows.kept(first, end, ((job.prompt_length - 1) // settings.block_size, job.shared_blocks))
        hashes = [job.window_hashes[at] for at in kept]
        if evicted := windows.store(hashes):
            self._events.append(Removed(evicted, group=_WINDOW_GROUP))
        event = self._stored(job, first, end)
        event.hashes, event.block_size, event.media = hashes, settings.window_block_size, ()
        event.group, event.attention, event.window = _WINDOW_GROUP, Attention.WINDOW, settings.window
        if 0 not in kept:
            event.salt = None
        self._events.append(event)

    def _announce(self, job: Job, first: int, end: int) -> None:
        self._events.append(self._stored(job, first, end))

    def _stored(self, job: Job, first: int, end: int) -> Stored:
        size = self.settings.block_size
        parent, salt = (job.hashes[first - 1], None) if first else (None, job.salt)
        start, stop = first * size, end * size
        event = Stored(
            job.hashes[first:end], parent, job.tokens[start:stop].tobytes(), size, job.adapter, salt
        )
        event.session_id = job.session_id
        if job.media:
            event.media = [
                MediaRange(
                    item.identifier, item.start - start, min(-(-item.end // size) * size, stop) - start
                )
                for item in job.media
                if item.start < stop and item.end > start
            ]
        return event

    def _begin_decoding(self, job: Job) -> None:
        self._prefilling.remove(job)
        self.output_tokens += 1
        job.origin, job.turn = self._steps - job.computed, next(self._turns)
        self._decoding += 1
        self._origins += job.origin
        # The last token of the output is never fed back.
        heappush(self._ends, (job.origin + len(job.tokens) - 1, job.turn, job))
        self._note_next_edge(job, job.computed)

    def _note_next_edge(self, job: Job, position: int) -> None:
        """The next token, from `position` on, that is the first or the last of its block."""
        size = self.settings.block_size
        if position % size:
            position += size - 1 - position % size
        heappush(self._block_edges, (job.origin + position, job.turn, job))

    def _cross_block_edges(self) -> None:
        edges = self._block_edges
        while edges and (edges[0][0] <= self._steps or edges[0][1] != edges[0][2].turn):
            _, turn, job = heappop(edges)
            length = self._steps - job.origin + 1
            if job.turn == turn and self._extend(job, length):
                self._note_next_edge(job, length)
        while self._ends and self._ends[0][1] != self._ends[0][2].turn:
            heappop(self._ends)

    def _stop(self, job: Job, keeps_blocks: bool = False) -> None:
        del self.running[job]
        if job.turn < 0:
            self._prefilling.remove(job)
        else:
            job.generated, job.turn = self.generated(job), -1
            self._decoding -= 1
            self._origins -= job.origin
        if keeps_blocks:
            self._kept.add(job)
        else:
            self._release(job)

    def _release(self, job: Job) -> None:
        if self.host:
            self.host.touch(job.hashes[: job.prompt_length // self.settings.block_size])
        self.cache.release(job.blocks, job.unsealed)
        job.blocks, job.unsealed = [], 0
