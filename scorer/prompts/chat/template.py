"""One chat template, and what vLLM and `transformers` do around rendering it."""

import re
from contextlib import suppress
from functools import lru_cache

from jinja2 import TemplateSyntaxError, Undefined

from scorer.prompts.budget import Budget
from scorer.prompts.chat import sandbox
from scorer.prompts.chat.content_format import loops_over_content
from scorer.prompts.chat.messages import Message, without_developer
from scorer.prompts.chat.renderer import SAMPLE_STEPS, refusal
from scorer.prompts.reuse import passes
from scorer.prompts.settings import Json
from scorer.request import Reason, Unscorable

# This must be the very marker that transformers uses, since a template may change its case or escape it.
_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG"
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\b")
_CLOCK_OR_CHANCE = re.compile(r"""strftime_now|\|\s*random\b|["']random["']""")
LATE_SYSTEM_TEXT = "\U0010fffd"
_MAX_REQUEST_TEMPLATE_CHARS = 64_000  # compiling cannot be interrupted
_MIN_REUSED_ITEMS = 12  # With fewer messages and tools, looking for known passes costs more than it saves.


class ChatTemplate:
    def __init__(self, source: str, content_format: str, model: str | None = None) -> None:
        """Given the `model` that it belongs to, the template reuses what it wrote for earlier requests."""
        self._model = model
        self._resumable = sandbox.compile_resumable(source) if model is not None else None
        self._source = source
        self._template = sandbox.compile_template(source)
        self._knows_developer = '"developer"' in source or "'developer'" in source
        self.varies = bool(_CLOCK_OR_CHANCE.search(source))
        self.takes_parts = content_format == "openai" or (
            content_format == "auto" and loops_over_content(sandbox.parse(source))
        )

    def render(
        self,
        messages: list[Message],
        variables: Json,
        has_developer: bool,
        budget: Budget,
        salt: str | None = None,
    ) -> str:
        """Only requests with the same `salt` share any work."""
        if has_developer and not self._knows_developer:
            messages = without_developer(messages)
        if not variables.pop("continue_final_message", False):
            return self._render(messages, variables, budget, salt)
        if variables.get("add_generation_prompt"):
            raise Unscorable(Reason.BAD_REQUEST, "continue_final_message needs add_generation_prompt: false")
        final, final_text = _with_end_mark(messages[-1])
        text = self._render([*messages[:-1], final], variables, budget, salt)
        head, mark, tail = text.rpartition(_END_MARK)
        if not mark or final_text.strip() not in text:
            raise Unscorable(Reason.TEMPLATE_ERROR, "the chat template leaves out the message to continue")
        # A template that trimmed the space after the mark would have trimmed the message too.
        return head if tail.startswith(" ") else head.rstrip()

    def with_late_system_message(self) -> str | None:
        """Returns None if the template refuses such a chat.

        The engines try this in plain Jinja, so a template that needs more than that counts as refusing.
        """
        turns = (("system", "t"), ("user", "t"), ("system", LATE_SYSTEM_TEXT), ("user", "t"))
        messages = [{"role": role, "content": content} for role, content in turns]
        variables = {"add_generation_prompt": False, "strftime_now": Undefined()}
        with suppress(Unscorable):
            if not _GENERATION_TAG.search(self._source):
                return self._render(messages, variables, Budget(steps=SAMPLE_STEPS), None)
        return None

    def _render(self, messages: list[Message], variables: Json, budget: Budget, salt: str | None) -> str:
        variables["messages"] = messages
        try:
            if self._model is not None and self._gains_from_reuse(messages, variables.get("tools")):
                return self._render_long(self._model, variables, budget, salt)
            return sandbox.render(self._template, variables, budget)
        except Unscorable:
            raise
        except Exception as error:
            raise Unscorable(Reason.TEMPLATE_ERROR, f"the chat template failed: {error!r:.300}") from None

    def _gains_from_reuse(self, messages: list[Message], tools: object) -> bool:
        """Finding a known pass reads all its text. Running it costs about as much as reading the template."""
        items = len(messages) + (len(tools) if type(tools) is list else 0)
        return items >= _MIN_REUSED_ITEMS and _text_chars(messages) < items * len(self._source)

    def _render_long(self, model: str, variables: Json, budget: Budget, salt: str | None) -> str:
        if self._resumable is not None:
            run = passes.Passes((self._resumable, hash(salt)), sandbox.PURE_FUNCTIONS)
            with suppress(passes.CannotResume):
                text = sandbox.render_resuming(self._resumable, variables, budget, run)
                passes.count_render(model, run.outcome(len(variables["messages"])))
                return text
        passes.count_render(model, passes.UNSUPPORTED)
        return sandbox.render(self._template, variables, budget)


@lru_cache(maxsize=16)
def request_template(source: str, content_format: str) -> ChatTemplate:
    if len(source) > _MAX_REQUEST_TEMPLATE_CHARS:
        raise Unscorable(Reason.TOO_LARGE, "the request's chat template is too long")
    try:
        return ChatTemplate(source, content_format)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise refusal(f"the request's template does not compile: {error}") from None


def _text_chars(messages: list[Message]) -> int:
    chars = 0
    for message in messages:
        content = message.get("content")
        if type(content) is list and content and type(content[0]) is dict:
            content = content[0].get("text")
        if type(content) is str:
            chars += len(content)
    return chars


def _with_end_mark(message: Message) -> tuple[Message, str]:
    """Returns a copy of the message with the mark after its last text, and that text."""
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": f"{content}{_END_MARK} "}, content
    for at in reversed(range(len(content))):
        if "text" in content[at]:
            text = content[at]["text"]
            marked = content[at] | {"text": f"{text}{_END_MARK} "}
            return message | {"content": [*content[:at], marked, *content[at + 1 :]]}, text
    raise Unscorable(Reason.BAD_REQUEST, "the final message has no text to continue")
