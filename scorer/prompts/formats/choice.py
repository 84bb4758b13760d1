"""Chooses a model's prompt format from its files, as vLLM does, and loads the renderer for it."""

import importlib
from collections.abc import Mapping

from scorer.prompts.chat.jinja import JinjaRenderer, template_sources
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.formats.deepseek import DeepSeekV4Renderer, DeepSeekV32Renderer
from scorer.prompts.settings import ModelError, ModelSettings
from scorer.prompts.tokenizer.files import ModelFiles, json_file
from scorer.prompts.tokenizer.variants import HfVariants, Variants

LOCAL_FORMATS = ("hf", "harmony", "mistral", "deepseek_v32", "deepseek_v4")
"""A model of any other format is left to its engines."""
# vLLM 0.36's `ModelConfig` sets these tokenizer modes.
_BY_ARCHITECTURE = {
    "Alpamayo2Super": "alpamayo2_super",
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4",
    "DeepseekV41ForCausalLM": "deepseek_v41",
    "ErgoForCausalLM": "ergo",
    "HYV4VLForConditionalGeneration": "hy_v4",
    "InklingForCausalLM": "inkling",
    "InklingForConditionalGeneration": "inkling",
    "Inkling2ForConditionalGeneration": "inkling",
    "Inkling2LoopForConditionalGeneration": "inkling",
    "KimiK3ForConditionalGeneration": "kimi_k3",
    "KimiK31ForConditionalGeneration": "kimi_k3",
    "MoonshotKimiaForCausalLM": "kimi_audio",
    "Qwen4MoeForConditionalGeneration": "qwen4",
}
# vLLM has a template of its own for these model types, and uses it if the model has none.
_TYPES_WITH_FALLBACK = """
    blip-2 clip colpali deepseek_ocr deepseek_ocr2 deepseek_vl_v2 minicpm_ocr minicpmv minicpmv4_6 minicpmv4_7
    openvla paligemma unlimited-ocr unlimited_ocr
"""
# For these, it uses its own in any case.
_TYPES_WITH_OVERRIDE = ("shieldgemma2", "siglip", "siglip2")


def choose_format(settings: ModelSettings, files: ModelFiles) -> str:
    config = json_file(files.data, "config.json")
    tokenizer_config = json_file(files.data, "tokenizer_config.json")
    model_type = config.get("model_type")
    if model_type == "gpt_oss":
        return "harmony"  # No flag of vLLM turns it off.
    if settings.tokenizer_mode != "auto":
        return settings.tokenizer_mode
    # A folder with only a tokenizer still shows gpt-oss, by one of its special tokens and that token's id.
    if not config and all(
        mark in files.data.get("tokenizer.json", b"") for mark in (b"<|constrain|>", b"200003")
    ):
        return "harmony"
    for architecture in config.get("architectures") or ():
        if architecture in _BY_ARCHITECTURE:
            return _BY_ARCHITECTURE[architecture]
    if files.mistral_tokenizer is not None:
        return "mistral"
    if "tokenizer.json" not in files.data and "auto_map" in tokenizer_config:
        return "repository code"
    if (config.get("text_config") or config).get("unlimited_ocr2"):
        return "unlimited_ocr2"
    has_fallback = model_type in _TYPES_WITH_FALLBACK.split() and not _has_template(files.data)
    if settings.chat_template is None and (has_fallback or model_type in _TYPES_WITH_OVERRIDE):
        return "built-in template"
    return "hf"


def load_format(name: str, settings: ModelSettings, files: ModelFiles) -> tuple[Renderer, Variants]:
    """The makers' libraries are slow to import, so each is imported only for a model that needs it."""
    if name == "mistral":
        if files.mistral_tokenizer is None:
            raise ModelError(
                f"{files.source} has neither tekken.json nor tokenizer.model.v*. "
                "Set `tokenizer` to a model that has one, or change `tokenizer_mode`"
            )
        _require("mistral", "mistral_common", "sentencepiece")
        from scorer.prompts.formats.mistral import load_mistral

        return load_mistral(settings, files.mistral_tokenizer)
    variants = HfVariants(files.source, files.data, as_is=name.startswith("deepseek"))
    if name == "harmony":
        _require("gpt-oss", "openai_harmony")
        from scorer.prompts.formats.harmony import HarmonyRenderer

        return HarmonyRenderer(settings), variants
    if name == "deepseek_v32":
        return DeepSeekV32Renderer(settings), variants
    if name == "deepseek_v4":
        return DeepSeekV4Renderer(settings), variants
    return JinjaRenderer(settings, files.data, variants.special_tokens), variants


def _has_template(files: Mapping[str, bytes]) -> bool:
    return bool(template_sources(files) or json_file(files, "chat_template.json").get("chat_template"))


def _require(extra: str, *modules: str) -> None:
    try:
        for module in modules:
            importlib.import_module(module)
    except ImportError as error:
        raise ModelError(
            f"its prompt format needs the extra `{extra}` ({error}). "
            f"Install prefixroute[{extra}], as with `pip install '.[{extra}]'`, or set `tokenize: engine`"
        ) from error
