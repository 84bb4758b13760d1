"""The input of a /v1/responses body for gpt-oss, as chat messages that Harmony renders to the same prompt.

vLLM does not make a chat of such a body, so the rules differ from those for other models.
"""

from typing import Any

from scorer.prompts.budget import Budget
from scorer.prompts.chat.messages import Message
from scorer.prompts.settings import EngineTraits, Json
from scorer.request import Reason, Unscorable


class EmptyTurn(dict[str, Any]):
    """An assistant's message with no text. Responses keeps it, whereas the chat route would drop it."""

    def __init__(self, channel: str | None) -> None:
        super().__init__(role="assistant", content="")
        self.channel = channel


def joined_text(content: object) -> str | None:
    """A message's text parts with nothing between them, or None if it has none."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    texts = [part if isinstance(part, str) else part.get("text") for part in content]
    return "".join(filter(None, texts)) if any(text is not None for text in texts) else None


def harmony_messages(
    instructions: str | None, items: list[Json], traits: EngineTraits, budget: Budget
) -> list[Message]:
    if instructions is None and items and items[0].get("role") in ("system", "developer"):
        instructions, items = joined_text(items[0].get("content")), items[1:]
    messages: list[Message] = [{"role": "system", "content": [] if instructions is None else instructions}]
    # A result belongs to the latest call with its id, so each call gets an id of its own.
    own_ids: dict[str, str] = {}
    for at, item in enumerate(items):
        budget.step()
        kind = item.get("type") or ("reasoning" if "summary" in item else "message")
        if kind == "message":
            messages += _message(item)
        elif kind == "reasoning":
            if text := "\n".join(part["text"] for part in item.get("content") or ()):
                messages.append({"role": "assistant", "content": "", "reasoning": text})
            elif item.get("content"):
                messages.append(EmptyTurn("analysis"))
            elif traits.release >= (0, 34):
                messages.append(EmptyTurn(None))
        elif kind == "function_call":
            own_ids[item["call_id"]] = str(at)
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": str(at), "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        elif kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": own_ids[item["call_id"]], "content": item["output"]}
            )
        else:
            reason = Reason.SERVER_STATE if kind == "item_reference" else Reason.BAD_REQUEST
            raise Unscorable(reason, f"an input item of type {kind!r:.60} cannot be scored for gpt-oss")
    return messages


def _message(item: Json) -> list[Message]:
    role, content = item["role"], item["content"]
    if role in ("system", "developer"):
        text = joined_text(content)
        return [{"role": role, "content": text}] if text else []
    texts = [content] if isinstance(content, str) else [part.get("text") for part in content]
    parts = [{"type": "text", "text": text} for text in texts if text]
    return [{"role": role, "content": parts} if parts or role != "assistant" else EmptyTurn("final")]
