"""Bounds the work that reading one request may do."""

from collections.abc import Callable

from scorer.request import Reason, Unscorable

_MAX_STEPS = 3_000_000
_MAX_BUILT_CHARS = 512_000_000
PART_CHARS = 2500  # what a message's part costs the budget, so that a request can have about 200,000
VARIABLE_CHARS = 200  # what copying a template's variable costs
_VALUE_CHARS = 500  # what a parsed value costs, so that a request can have about a million


class Budget:
    """Every loop calls `step`, which raises once the caller's time is up or too many steps were taken."""

    __slots__ = ("_chars", "_keep_going", "_steps")

    def __init__(self, keep_going: Callable[[], bool] | None = None, steps: int = _MAX_STEPS) -> None:
        self._keep_going = keep_going
        self._steps = steps
        self._chars = _MAX_BUILT_CHARS

    def step(self) -> None:
        self._steps -= 1
        if self._steps < 0:
            raise Unscorable(Reason.TOO_LARGE, "the request or its chat template takes too many steps")
        if self._keep_going is not None and not self._keep_going():
            raise Unscorable(Reason.DEADLINE, "the time for reading the request ran out")

    def build(self, chars: int) -> None:
        """Count text that a template makes on the way to its output, and take a step."""
        self.count(chars)
        self.step()

    def parse(self, text: str) -> None:
        """Count the values of JSON inside a string. Escapes hide them from the count of the whole body."""
        self.build(_VALUE_CHARS * (text.count(",") + text.count("[") + text.count("{")))

    def count(self, chars: int) -> None:
        self._chars -= chars
        if self._chars < 0:
            raise Unscorable(Reason.TOO_LARGE, "the chat template builds too much text")
