"""Renders a chat with the model's Jinja template, chosen as vLLM chooses it."""

from bisect import bisect_left
from collections.abc import Mapping

from jinja2 import TemplateSyntaxError

from scorer.prompts.apis.options import ChatRequest
from scorer.prompts.budget import Budget
from scorer.prompts.chat.media import STAND_INS, Part, end_at_first_item, split_at_markers
from scorer.prompts.chat.messages import Conversation
from scorer.prompts.chat.renderer import SAMPLE_STEPS, Renderer, refusal
from scorer.prompts.chat.template import ChatTemplate, request_template
from scorer.prompts.settings import Json, ModelError, ModelSettings
from scorer.prompts.tokenizer.files import NAMED_TEMPLATES, json_file, read_template
from scorer.request import Unscorable

_TEXT_FOR_MEDIA = "\U0010fffd"
# Arguments of `apply_chat_template` and Jinja's own globals: a kwarg of such a name never reaches a template.
_RESERVED = frozenset(
    ("tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs")
) | frozenset(("range", "dict", "lipsum", "cycler", "joiner", "namespace"))


def template_sources(files: Mapping[str, bytes]) -> dict[str, str]:
    """The tokenizer's templates by name. Template files replace those in its config."""
    sources = {
        name.removeprefix(f"{NAMED_TEMPLATES}/").removesuffix(".jinja"): data.decode()
        for name, data in files.items()
        if name.startswith(NAMED_TEMPLATES)
    }
    if "chat_template.jinja" in files:
        sources["default"] = files["chat_template.jinja"].decode()
    listed = sources or json_file(files, "tokenizer_config.json").get("chat_template") or {}
    if isinstance(listed, list):
        return {entry["name"]: entry["template"] for entry in listed}
    return {"default": listed} if isinstance(listed, str) else listed


class JinjaRenderer(Renderer):
    def __init__(
        self, settings: ModelSettings, files: Mapping[str, bytes], special_tokens: Mapping[str, str]
    ) -> None:
        super().__init__(settings)
        self._defaults = {"tools": None, "documents": None, **special_tokens}
        self._defaults |= _without_reserved(settings.default_chat_template_kwargs)
        self._named = sources = template_sources(files)
        if settings.chat_template is not None:
            plain = with_tools = sources.get(settings.chat_template) or read_template(settings.chat_template)
        else:
            # Multimodal models keep their processor's template in a file of its own.
            plain = json_file(files, "chat_template.json").get("chat_template") or sources.get("default", "")
            with_tools = sources.get("tool_use") or sources.get("default") or plain
        compiled = {source: self._compile(source) for source in {plain, with_tools} if source}
        self._plain, self._with_tools = templates = compiled.get(plain), compiled.get(with_tools)
        self.varies = any(each.varies for each in compiled.values())
        self.merges_system = any(not each or each.with_late_system_message() is None for each in templates)
        self.shows_tool_references = bool(
            self._with_tools and self._with_tools.takes_parts and "tool_reference" in with_tools
        )
        self._markers = {each: self._find_markers(each) for each in compiled.values()}

    def render(self, chat: ChatRequest, validated: bool, budget: Budget) -> list[Part]:
        variables = self.variables(chat, self._defaults, budget)
        if chat.chat_template_kwargs:
            variables = _without_reserved(variables)
        self.set_date(variables)
        template, salt = self._choose(chat, variables), chat.cache_salt

        def rendered(as_text: str) -> tuple[str, list[Json]]:
            turns = Conversation(chat.messages, template.takes_parts, budget, validated, self.traits, as_text)
            text = template.render(turns.messages, {**variables}, turns.has_developer, budget, salt)
            return text, turns.media

        text, media = rendered("")
        if not media:
            return [text]
        if parts := split_at_markers(text, self._markers.get(template, {}), media, chat):
            return parts
        # The items' places are unknown. The first is where the prompt changes once they all become text.
        return end_at_first_item(text, _common_length(text, rendered(_TEXT_FOR_MEDIA)[0]), len(media))

    def _choose(self, chat: ChatRequest, variables: Json) -> ChatTemplate:
        in_kwargs = variables.pop("chat_template", None)
        source = chat.chat_template or (in_kwargs if self.settings.chat_template is None else None)
        if source:
            source = self._named.get(source, source)
            return request_template(source, self.settings.chat_template_content_format)
        template = self._plain if variables["tools"] is None else self._with_tools
        if template is None:
            raise refusal(
                "the model has no chat template: set `chat_template` or `tokenizer_mode` as for vLLM"
            )
        return template

    def _compile(self, source: str) -> ChatTemplate:
        try:
            return ChatTemplate(source, self.settings.chat_template_content_format, self.settings.name)
        except TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template does not compile: line {error.lineno}: {error.message} "
                "Set `chat_template` to the template that vLLM uses"
            ) from error

    def _find_markers(self, template: ChatTemplate) -> Mapping[str, str]:
        """By modality, the text that the template adds to a message for one item."""
        if not template.takes_parts:
            return STAND_INS

        def text_with(*parts: Json) -> str:
            content = [{"type": "text", "text": "A"}, *parts, {"type": "text", "text": "B"}]
            variables = self._defaults | {"add_generation_prompt": True}
            try:
                messages = [{"role": "user", "content": content}]
                return template.render(messages, variables, False, Budget(steps=SAMPLE_STEPS))
            except Unscorable:
                return ""

        without, markers = text_with(), {}
        for modality in ("image", "audio", "video"):
            text = text_with({"type": modality})
            start = _common_length(text, without)
            if len(text) > len(without) > 0 and text.endswith(without[start:]):
                markers[modality] = text[start : start + len(text) - len(without)].strip()
        return markers


def _without_reserved(variables: Mapping[str, object]) -> Json:
    return {key: value for key, value in variables.items() if key not in _RESERVED}


def _common_length(first: str, second: str) -> int:
    """The length of the texts' common prefix. A binary search lets `startswith` do the comparing."""
    return bisect_left(range(len(first)), True, key=lambda at: not second.startswith(first[: at + 1]))
