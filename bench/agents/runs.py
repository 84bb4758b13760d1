"""An agent's run: a task, 30 tools, and turns that each add one tool call and its result."""

import json
import random
from typing import Any

import msgspec

from bench.requests.jobs import MARK, MODEL, NUMBER_DIGITS
from bench.texts import Texts

TOOLS = 30
_SYSTEM_BYTES, _TASK_BYTES = 6000, 600
_RESULT_BYTES = (200, 600, 1500, 4400)
_TYPES = ("string", "string", "integer", "boolean")

_Json = dict[str, Any]


class AgentRun:
    """It has about 164 kB after 60 turns."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._rng, self._texts = random.Random(seed), Texts(seed)
        self._tools = [self._tool(number) for number in range(TOOLS)]
        self._messages: list[_Json] = [
            {"role": "system", "content": self._texts.mixed(_SYSTEM_BYTES)},
            {"role": "user", "content": self._texts.mixed(_TASK_BYTES)},
        ]

    def job_number(self, turns: int) -> int:
        return self._seed * 10_000 + turns

    def body(self, turns: int) -> bytes:
        while len(self._messages) < 2 + 2 * turns:
            self._add_turn(len(self._messages) // 2)
        messages = self._messages[: 2 + 2 * turns]
        return msgspec.json.encode(
            {"model": MODEL, "max_tokens": 16, "tools": self._tools, "messages": messages}
        )

    def _tool(self, number: int) -> _Json:
        properties = {
            f"option_{at}": {"type": self._rng.choice(_TYPES), "description": self._texts.question(90)}
            for at in range(self._rng.randint(2, 6))
        }
        parameters = {"type": "object", "properties": properties, "required": ["option_0"]}
        function = {
            "name": f"tool_{number}",
            "description": self._texts.question(300),
            "parameters": parameters,
        }
        return {"type": "function", "function": function}

    def _add_turn(self, turn: int) -> None:
        rng, texts = self._rng, self._texts
        call_id = f"call_{rng.getrandbits(64):016x}"
        arguments = json.dumps({"option_0": texts.question(60), "option_1": rng.randrange(1000)})
        function = {"name": f"tool_{rng.randrange(TOOLS)}", "arguments": arguments}
        calls = [{"id": call_id, "type": "function", "function": function}]
        mark = f" {MARK.decode()}{self.job_number(turn):0{NUMBER_DIGITS}}"
        result = texts.mixed(_RESULT_BYTES[turn % len(_RESULT_BYTES)]) + mark
        self._messages += [
            {"role": "assistant", "content": texts.question(130), "tool_calls": calls},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
