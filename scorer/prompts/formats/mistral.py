"""Mistral's own prompt format and tokenizers, from `tekken.json` or `tokenizer.model.v*`.

`mistral-common` lays out the prompt. It is given encoders that only take note of each text and media item.
The texts are encoded afterwards, in cached pieces and under the request's deadline, and no item is fetched.
"""

import copy
from array import array
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.chunk import AudioURLChunk, ImageURLChunk
from mistral_common.protocol.instruct.converters import convert_openai_messages, convert_openai_tools
from mistral_common.protocol.instruct.normalize import get_normalizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy, Tokenizer
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from scorer.prompts.apis.options import ChatRequest
from scorer.prompts.budget import Budget
from scorer.prompts.chat.media import Part, media_of, modality_of
from scorer.prompts.chat.messages import (
    Message,
    rebuild_tool_call,
    with_reasoning_renamed,
    with_short_call_ids,
)
from scorer.prompts.chat.renderer import Renderer, refusal
from scorer.prompts.settings import Json, ModelSettings
from scorer.prompts.tokenizer.encoder import Encoder
from scorer.prompts.tokenizer.split_points import WORD_PATTERNS
from scorer.prompts.tokenizer.variants import Variants
from scorer.request import Prompt, Reason, Unscorable

_MAX_ITEMS = 20_000  # of messages, parts and tool calls: the library cannot be interrupted as it merges them


def load_mistral(settings: ModelSettings, path: Path) -> tuple[Renderer, Variants]:
    tokenizer = MistralTokenizer.from_file(path)
    return MistralRenderer(settings, tokenizer), _OneVariant(tokenizer.instruct_tokenizer.tokenizer)


class MistralRenderer(Renderer):
    """The library's validator is not run. It changes no prompt, and the engine refuses for itself."""

    format = "mistral"
    writes_ids = True

    def __init__(self, settings: ModelSettings, tokenizer: MistralTokenizer) -> None:  # type: ignore[type-arg]
        super().__init__(settings)
        self._layout = tokenizer.instruct_tokenizer
        self._tokenizer: Tokenizer = self._layout.tokenizer
        self._normalizer = get_normalizer(self._tokenizer.version, self._tokenizer.model_settings_builder)

    def render(self, chat: ChatRequest, validated: bool, budget: Budget) -> list[Part]:
        recorder = _Recorder(self._tokenizer, budget)
        layout = copy.copy(self._layout)
        layout.tokenizer = recorder  # type: ignore[assignment]
        if layout.image_encoder is not None:
            layout.image_encoder = recorder.encode_image  # type: ignore[assignment]
        if layout.audio_encoder is not None:
            layout.audio_encoder = recorder.encode_audio  # type: ignore[assignment]
        try:
            request = self._request(chat, validated, recorder, budget)
            ids = layout.encode_instruct(self._normalizer.from_chat_completion_request(request)).tokens
        except (MistralCommonException, AssertionError) as error:
            raise refusal(f"Mistral's format refuses the chat: {error!s:.300}") from None
        return [number if number >= 0 else recorder.parts[~number] for number in ids]

    def _request(
        self, chat: ChatRequest, validated: bool, recorder: "_Recorder", budget: Budget
    ) -> ChatCompletionRequest:  # type: ignore[type-arg]
        variables = self.variables(chat, self.settings.default_chat_template_kwargs, budget)
        messages, items = [], 0
        for message in chat.messages:
            content, calls = message.get("content"), message.get("tool_calls") or ()
            items += 1 + len(calls) + (len(content) if isinstance(content, list) else 0)
            if items > _MAX_ITEMS:
                raise Unscorable(
                    Reason.TOO_LARGE, f"the chat has over {_MAX_ITEMS} messages, parts and calls"
                )
            budget.step()
            if calls:
                # vLLM has parsed the arguments by now, and has emptied those that are not an object.
                message = message | {"tool_calls": [rebuild_tool_call(call, False, budget) for call in calls]}
            if validated:
                message = with_short_call_ids(with_reasoning_renamed(message))
            messages += convert_openai_messages([_with_media_noted(message, chat, recorder)])
        fields: Json = {"messages": messages}
        if variables.get("tools") is not None:
            fields["tools"] = convert_openai_tools(variables["tools"])
        if self._tokenizer.model_settings_builder is not None:
            fields["reasoning_effort"] = variables.get("reasoning_effort")
            wanted = chat.response_format or {}
            has_schema = (wanted.get("json_schema") or {}).get("schema") is not None
            if self.traits.release >= (0, 34) and (has_schema or wanted.get("type") == "json_object"):
                fields["response_format"] = wanted
        if variables["continue_final_message"]:
            messages[-1] = messages[-1].model_copy(update={"prefix": True})
        return ChatCompletionRequest(**fields)


def _with_media_noted(message: Message, chat: ChatRequest, recorder: "_Recorder") -> Message:
    """Replace each item's address or data with the number that the recorder gave it."""
    content = message.get("content")
    if not isinstance(content, list):
        return message
    parts = []
    for part in content:
        if modality := modality_of(part):
            kind = "image_url" if modality == "image" else "audio_url"
            part = {"type": kind, kind: str(recorder.note(media_of(part, chat)))}
        parts.append(part)
    return message | {"content": parts}


class _Recorder:
    """Stands in for the library's encoders during one request. It gives each text or item a negative id."""

    def __init__(self, tokenizer: Tokenizer, budget: Budget) -> None:
        self._budget = budget
        self.parts: list[Part] = []
        self.bos_id, self.eos_id = tokenizer.bos_id, tokenizer.eos_id
        self.version, self.model_settings_builder = tokenizer.version, tokenizer.model_settings_builder

    def note(self, part: Part) -> int:
        self._budget.step()
        self.parts.append(part)
        return -len(self.parts)

    def encode(self, text: str, bos: bool, eos: bool) -> list[int]:
        return [self.note(text)]

    def encode_image(self, chunk: ImageURLChunk) -> SimpleNamespace:
        return SimpleNamespace(tokens=[int(chunk.get_url())], image=np.empty(0))

    def encode_audio(self, chunk: AudioURLChunk) -> SimpleNamespace:
        return SimpleNamespace(tokens=[int(chunk.url)], audio=None)

    def decode(self, tokens: list[int], special_token_policy: SpecialTokenPolicy) -> str:
        return ""


class _TekkenEncoder(Encoder):
    # These tokenizers can take over a second on a million characters, and cannot be interrupted.
    longest_piece = 200_000

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self.ids_before = array("I", [tokenizer.bos_id]).tobytes()
        pattern = tokenizer._model._pat_str if isinstance(tokenizer, Tekkenizer) else None
        self.cuts_at_word_ends = pattern in (None, *WORD_PATTERNS.values())

    def encode_piece(self, piece: str) -> bytes:
        return array("I", self._tokenizer.encode(piece, bos=False, eos=False)).tobytes()

    def decode(self, ids: Sequence[int]) -> str:
        known = [int(number) for number in ids if number < self._tokenizer.n_words]
        return self._tokenizer.decode(known, SpecialTokenPolicy.KEEP)


class _SentencePieceEncoder(_TekkenEncoder):
    """This tokenizer puts a space before each text. So every piece is given with one, and encoded without."""

    def encode(
        self, text: str, add_special_tokens: bool, salt: str | None, budget: Budget, known: int | None = None
    ) -> Prompt:
        return super().encode(text and f" {text}", add_special_tokens, salt, budget, known and known + 1)

    def encode_part(
        self, text: str, salt: str | None, budget: Budget, known: int | None, continues: bool
    ) -> tuple[bytes, int]:
        return super().encode_part(text and f" {text}", salt, budget, known and known + 1, continues)

    def encode_piece(self, piece: str) -> bytes:
        if piece == " ":
            return array("I", [self._tokenizer.get_special_token("▁")]).tobytes()
        piece.encode()  # This raises a clearer error for a lone surrogate than the library does.
        return super().encode_piece(piece[1:])

    def decode(self, ids: Sequence[int]) -> str:
        return super().decode(ids).replace("▁", " ")


class _OneVariant:
    """Every engine runs these files with the same library, so there is nothing to choose between."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.names: tuple[str, ...] = ("mistral",)
        self.special_tokens = {"eos_token": "</s>"}

    def encoder(self, name: str, chat_sample: str) -> Encoder:
        kind = _TekkenEncoder if isinstance(self._tokenizer, Tekkenizer) else _SentencePieceEncoder
        return kind(self._tokenizer)
