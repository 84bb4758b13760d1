"""Chooses how SGLang renders a model's chats, and says where only SGLang itself can."""

import re
from collections.abc import Mapping
from typing import Any

from scorer.prompts.chat.jinja import template_sources
from scorer.prompts.settings import Json, ModelSettings
from scorer.prompts.sglang.renderer import SglangDeepSeekRenderer, SglangJinjaRenderer, SglangRenderer
from scorer.prompts.tokenizer.files import ModelFiles, json_file, read_template

# Unless --chat-template is given, SGLang has a template of its own for these model paths and model types.
_BUILT_IN_PATHS = re.compile(
    r"internvl|janus|vicuna|llava-v1\.5|llava-next-video-(7|34)b|llava-v1\.6-(yi-)?34b|llava-onevision-qwen2"
    r"|\bpoints\b|moss.*vl|deepseek.*vl2|deepseek-ocr|minicpm-[vo](?!-4[._][67])|phi-4-multimodal|unlimited"
    r"|paddleocr|whisper",
    re.IGNORECASE,
)
_BUILT_IN_TYPES = """
    deepseek-ocr deepseek_vl_v2 internvl_chat minicpmo minicpmv moss_vl multi_modality paddleocr_vl phi4mm
    unlimited-ocr unlimited_ocr whisper
"""
# For these, SGLang renders in code, or rewrites a request in ways that only that model's template needs.
_CODE_ARCHITECTURES = re.compile("DeepseekV4|KimiK3|ErgoForCausalLM|Inkling|Ernie5_5|MuseSpark")
_CODE_TYPES = """
    deepseek_v41 ernie5_5_moe gigachat4 minimax_m3_vl nemotron_parse qwen4 qwen4_exp qwen4_moe
"""
_SUB_CONFIGS = ("text_config", "vision_config", "llm_config", "language_config", "thinker_config")
# SGLang leaves the vision tower of these off by default.
_TEXT_BY_DEFAULT = re.compile("Gemma3For|Llama4For|Step3VLFor")


def choose_renderer(
    settings: ModelSettings, files: ModelFiles, special_tokens: Mapping[str, str]
) -> SglangRenderer:
    config = json_file(files.data, "config.json")
    architecture = _architecture(config)
    text_config = config.get("text_config") or {}
    types = {config.get("model_type"), text_config.get("model_type"), text_config.get("source_model_type")}
    source = _template(settings, files.data)
    is_built_in = settings.chat_template is None and (
        config.get("model_type") in _BUILT_IN_TYPES.split()
        or _BUILT_IN_PATHS.search(f"{settings.name} {files.source}")
    )
    if (
        is_built_in
        or _CODE_ARCHITECTURES.search(architecture)
        or not types.isdisjoint(_CODE_TYPES.split())
        or settings.tokenizer_mode == "deepseek_v4"
        or "reasoning_mode_token" in source  # Hunyuan's
    ):
        return SglangRenderer(settings, config, special_tokens)
    if settings.tokenizer_mode == "deepseek_v32" or ("DeepseekV3" in architecture and not source):
        return SglangDeepSeekRenderer(settings, config, special_tokens)
    return SglangJinjaRenderer(settings, config, special_tokens, source)


def is_multimodal(config: Json, server_flags: Mapping[str, Any]) -> bool:
    """If so, SGLang encodes a rendered chat as it does a plain prompt, with BOS if the tokenizer adds it."""
    if config.keys().isdisjoint(_SUB_CONFIGS):
        return False
    enabled = server_flags.get("enable_multimodal")
    return not _TEXT_BY_DEFAULT.match(_architecture(config)) if enabled is None else bool(enabled)


def _architecture(config: Json) -> str:
    return str((config.get("architectures") or [""])[0])


def _template(settings: ModelSettings, files: Mapping[str, bytes]) -> str:
    """SGLang has one template for all chats. Of several named ones, it takes the first."""
    named = template_sources(files)
    if (given := settings.chat_template) is not None:
        return named.get(given) or read_template(given).strip("\n").replace("\\n", "\n")
    if "chat_template.jinja" in files:
        return named["default"]
    first = next(iter(named.values()), "")
    return str(json_file(files, "chat_template.json").get("chat_template") or first)
