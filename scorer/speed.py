"""How long an engine takes, learned while it works. Everything that needs a time asks this one model.

    a prefill:      seconds = per_token x tokens + per_attended x tokens x their mean position
    a decode step:  seconds = per_step + per_context x the context of the running requests

The engines of one model share a least-squares fit of each line, and each engine has a factor of its own on
top. Until something is measured, the figures are a guess: those of a 32B model on two H100s.

An engine announces a step's blocks when the step ends. But vLLM on a GPU schedules one step ahead, and while
it is busy it announces them when the step starts. No event tells which, so both the time before and the time
after an announcement are fitted. The one that grows more with the tokens is the time of their prefill.
"""

import math
from dataclasses import dataclass, field
from operator import mul
from typing import NamedTuple

import numpy as np

from scorer.sessions import Pauses

# Each sample makes the earlier ones count for this much less, so about the last 200 matter.
_MEMORY = 0.995
# Where the samples cannot tell the terms apart, a pull of this weight keeps the guess's proportions.
_PULL = 0.05
_SAMPLES_SOLVED_ONE_BY_ONE, _SAMPLES_A_SOLVE = 32, 8
_WEIGHTS = _MEMORY ** np.arange(_SAMPLES_A_SOLVE)[::-1]
_LEAST_SHARE = 1e-3
# An engine's own factor follows about its last 16 samples. Small differences are noise, and would otherwise
# send every request of a quiet fleet to the same engine.
_OWN_SAMPLES, _LEAST_DIFFERENCE, _MOST_DIFFERENCE = 16, math.log(1.15), math.log(64)
# On an idle engine, or where full steps follow each other, both fits are right. Noise must not choose.
_EARLY_MARGIN, _LEAST_EARLY_SAMPLES = 1.3, 3
_RECENT_REQUESTS, _RECENT_ANSWERS = 128, 200
_GUESSED_OUTPUT_TOKENS = 300
_MOST_PREFIX_REUSE = 0.9
# Host memory gives 100,000 tokens a second, and by its weight each counts as half a token to load.
_GUESSED_LOAD_SECONDS = 20e-6


class Speed(NamedTuple):
    """All are in seconds."""

    per_token: float = 53.2e-6
    per_attended: float = 1.854e-9
    per_step: float = 13.73e-3
    per_context: float = 44.2e-9
    is_measured: bool = False
    """Whether a prefill was timed. Otherwise all the figures are a guess."""

    def prefill_seconds(self, tokens: float, cached_tokens: float = 0) -> float:
        return tokens * (self.per_token + self.per_attended * (cached_tokens + tokens / 2))

    def step_seconds(self, context_tokens: float) -> float:
        return self.per_step + self.per_context * context_tokens

    def busy_step_seconds(self, prefill: "Prefill") -> float:
        tokens, attended, context_tokens = prefill
        return self.per_token * tokens + self.per_attended * attended + self.step_seconds(context_tokens)

    def times(self, prefill: float, step: float) -> "Speed":
        per_token, per_attended, per_step, per_context, is_measured = self
        return Speed(
            per_token * prefill, per_attended * prefill, per_step * step, per_context * step, is_measured
        )


GUESS = Speed()


class Prefill(NamedTuple):
    """The work of a step that computes prompt tokens."""

    tokens: float
    attended: float
    """The sum of their positions."""
    context_tokens: float
    """That of the requests that decode beside them."""


class _Fit:
    """Finds a factor for each term of a guessed time, so that the relative errors are least.

    The errors are relative to the greater of the measured and the predicted time. So one long stall, or two
    events that we read in one go, cannot move the fit far.
    """

    def __init__(self, terms: int) -> None:
        self.samples = 0
        self.factors = [1.0] * terms
        self._sums = np.zeros((terms + 1, terms + 1))
        self._rows: list[list[float]] = []
        """The samples since the last solve. NumPy costs as much for one as for all."""

    def add(self, guessed: tuple[float, ...], seconds: float) -> float:
        """Returns the measured time over the predicted one."""
        predicted = self.predict(guessed)
        if not self.samples:
            self.factors, predicted = [seconds / predicted] * len(guessed), seconds
        scale = max(seconds, predicted)
        self._rows.append([each / scale for each in (*guessed, seconds)])
        self.samples += 1
        if self.samples < _SAMPLES_SOLVED_ONE_BY_ONE or not self.samples % _SAMPLES_A_SOLVE:
            self._solve()
        return seconds / predicted

    def predict(self, guessed: tuple[float, ...]) -> float:
        return float(sum(map(mul, guessed, self.factors)))

    def _solve(self) -> None:
        rows, self._rows = np.array(self._rows), []
        self._sums = self._sums * _MEMORY ** len(rows) + (rows.T * _WEIGHTS[-len(rows) :]) @ rows
        normal, factors = self._sums[:-1, :-1].copy(), self.factors
        for term in range(1, len(factors)):
            pull = _PULL / max(factors[0], factors[term]) ** 2
            for row, column in ((0, term), (term, 0)):
                normal[row, row] += pull
                normal[row, column] -= pull
        # No term is negative. One that would be is held just above nothing, and the others are fitted again.
        is_free, least = np.ones(len(factors), bool), _LEAST_SHARE * max(factors)
        solved = np.linalg.solve(normal, self._sums[:-1, -1])
        while solved.min() < least and is_free.sum() > 1:
            is_free[solved.argmin()] = False
            solved[~is_free] = least
            solved[is_free] = np.linalg.solve(normal[is_free][:, is_free], self._sums[:-1, -1][is_free])
        self.factors = [max(each, least) for each in solved.tolist()]


@dataclass(slots=True)
class OwnFactor:
    """Measured times over predicted ones, such as one engine's over those of its model's engines."""

    value: float = 1.0
    samples: int = 0
    _mean_log: float = 0.0

    def add(self, ratio: float) -> None:
        log = min(max(math.log(ratio), -_MOST_DIFFERENCE), _MOST_DIFFERENCE)
        self.samples = min(self.samples + 1, _OWN_SAMPLES)
        self._mean_log += (log - self._mean_log) / self.samples
        self.value = math.exp(self._mean_log) if abs(self._mean_log) > _LEAST_DIFFERENCE else 1.0


@dataclass(slots=True)
class Traffic:
    """What one model's recent requests were like, and how fast its engines served them."""

    usual_prompt_tokens: float = 0.0
    usual_new_tokens: float = 0.0
    usual_output_tokens: float = _GUESSED_OUTPUT_TOKENS
    speed: Speed = GUESS
    announces_early: bool = False
    """Whether a busy engine announces a step's blocks when the step starts."""
    pauses: Pauses = field(default_factory=Pauses)
    load_factor: OwnFactor = field(default_factory=OwnFactor)
    """The time of loading blocks from slower tiers, over the guess."""
    _requests: int = 0
    _output_tokens: float = 4 * _GUESSED_OUTPUT_TOKENS
    _answers: float = 4
    _prefills: _Fit = field(default_factory=lambda: _Fit(3))
    _early_prefills: _Fit = field(default_factory=lambda: _Fit(3))
    _steps: _Fit = field(default_factory=lambda: _Fit(2))

    @property
    def per_loaded(self) -> float:
        """The seconds for each token that a slower tier's weight takes off a match."""
        return _GUESSED_LOAD_SECONDS * self.load_factor.value

    @property
    def reuse(self) -> float:
        """How likely it is that others follow a new prompt, as turns of its session or with its prefix."""
        hit_rate = 1 - (self.usual_new_tokens + 1) / (self.usual_prompt_tokens + 1)
        return max(self.pauses.chances[0] * self.pauses.has_returns, min(2 * hit_rate, _MOST_PREFIX_REUSE))

    def add_request(self, prompt_tokens: int, new_tokens: int) -> None:
        """A request with no prompt, such as a GET, says nothing about prompts."""
        if prompt_tokens:
            self._requests = min(self._requests + 1, _RECENT_REQUESTS)
            self.usual_new_tokens += (new_tokens - self.usual_new_tokens) / self._requests
            self.usual_prompt_tokens += (prompt_tokens - self.usual_prompt_tokens) / self._requests

    def add_output(self, tokens: int, finished: int, more_running: int, open_requests: int) -> None:
        """Takes what an engine has done since its last report.

        The tokens include those of unfinished answers. So an answer counts half when it starts, and half when
        it ends, and the memory is longer than it takes for the fleet's `open_requests` to turn over.
        """
        answers = max(finished + more_running / 2, 0)
        kept = (1 - 1 / (_RECENT_ANSWERS + 2 * open_requests)) ** answers
        self._output_tokens = self._output_tokens * kept + tokens
        self._answers = self._answers * kept + answers
        if finished:
            self.usual_output_tokens = self._output_tokens / self._answers

    def add_prefill(
        self, prefill: Prefill, seconds: float, is_early: bool = False, steps: float = 1
    ) -> float:
        """Takes the time before a prefill's announcement, or after it if `is_early`, which covers `steps`.

        Returns that time over the predicted one.
        """
        tokens, attended, context_tokens = prefill
        beside = steps * GUESS.step_seconds(context_tokens)
        fit = self._early_prefills if is_early else self._prefills
        ratio = fit.add((GUESS.per_token * tokens, GUESS.per_attended * attended, beside), seconds)
        position = self.usual_prompt_tokens - self.usual_new_tokens / 2
        usual, early = (GUESS.per_token, GUESS.per_attended * position), self._early_prefills
        is_greater = early.predict(usual) > _EARLY_MARGIN * self._prefills.predict(usual)
        self.announces_early = is_greater and early.samples >= _LEAST_EARLY_SAMPLES
        self._update()
        return ratio

    def add_step(self, context_tokens: float, seconds: float) -> float:
        ratio = self._steps.add((GUESS.per_step, GUESS.per_context * context_tokens), seconds)
        self._update()
        return ratio

    def _update(self) -> None:
        prefills = self._early_prefills if self.announces_early else self._prefills
        per_token, per_attended, beside_prefill = prefills.factors
        # Until a decode step is timed, the rest of the steps with a prefill stands in for it.
        per_step, per_context = self._steps.factors if self._steps.samples else (beside_prefill,) * 2
        self.speed = Speed(
            GUESS.per_token * per_token,
            GUESS.per_attended * per_attended,
            GUESS.per_step * per_step,
            GUESS.per_context * per_context,
            is_measured=prefills.samples > 0,
        )
