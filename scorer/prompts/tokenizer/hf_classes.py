"""What the named tokenizer classes of `transformers` 5 make of a `tokenizer.json`.

They keep the file's vocabulary, merges and post-processor, and bring their own remaining steps.
"""

from fnmatch import fnmatchcase

from scorer.prompts.settings import Json

FILE = "file"
"""The name of the variant that takes `tokenizer.json` as it is."""

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = {"qwen2": _QWEN2_WORDS, "qwen3_5": _QWEN3_5_WORDS}
BYTE_LEVEL = ("gpt2", "qwen2", "qwen3_5")
SENTENCEPIECE = ("llama", "gemma")

_END = "<|endoftext|>"
DEFAULT_TOKENS = {
    "gpt2": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "qwen2": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "qwen3_5": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
}

# Model types for which the class that tokenizer_config.json names is overruled.
_FILE_TYPES = """
    aria arctic chameleon chatlm deepseek_ocr deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4
    deepseek_vl deepseek_vl_hybrid deepseek_vl_v2 ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe
    glm4_moe_lite glm4v glm4v_moe got_ocr2 gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared
    h2ovl_chat hyperclovax hyperclovax_vlm internlm2 jamba janus kimi_k25 kimi_linear llava llava_next
    mimo_v2_flash minicpm3 minicpmv minicpmv4_6 minicpmv4_7 minimax_m2 ministral ministral3 mistral mistral3
    mixtral molmo molmo2 nemotron olmo2 olmo3 olmo_hybrid opencua openvla paddleocr_vl persimmon phi3 phi3_v
    phimoe pixtral smolvlm stablelm step3_vl step3p5 step3p7 step5 step5_vl vipllava voxtral
"""
_OVERRULED = {
    **dict.fromkeys(_FILE_TYPES.split(), FILE),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "qwen3_5"),
    "qwen2": "qwen2",
    "hyperclovax_vision_v2": "gpt2",
}
_FILE_IDS = ("deepseek-ai/deepseek-r1-distill-llama-*", "deepseek-ai/deepseek-coder-*")
# The class of a model whose files name none.
_BY_TYPE = {
    **dict.fromkeys(("gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2", "dbrx"), "gpt2"),
    **dict.fromkeys(("qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_next"), "qwen2"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text"), "gemma"),
}


def class_of(source: str, config: Json, model_config: Json) -> str:
    """Returns the variant that vLLM's `AutoTokenizer` builds. A class with no rule here counts as `FILE`."""
    model_type = str(model_config.get("model_type"))
    if any(fnmatchcase(source.lower(), pattern) for pattern in _FILE_IDS):
        return FILE
    if model_type in _OVERRULED:
        return _OVERRULED[model_type]
    named = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if not named:
        return _BY_TYPE.get(model_type, FILE)
    rule = str(named).removesuffix("Fast").removesuffix("Tokenizer").lower()
    return rule if rule in DEFAULT_TOKENS else FILE


def apply_class(rule: str, file: Json, config: Json, unk_token: str | None) -> Json:
    model = {"type": "BPE", "vocab": file["model"]["vocab"], "merges": file["model"]["merges"]}
    prefix_space = config.get("add_prefix_space")
    normalizer: Json | None = None
    pre_tokenizer: Json
    if rule in BYTE_LEVEL:
        decoder = pre_tokenizer = {
            "type": "ByteLevel",
            "add_prefix_space": bool(prefix_space),
            "trim_offsets": True,
            "use_regex": rule == "gpt2",
        }
        if rule in QWEN_WORDS:
            normalizer = {"type": "NFC"}
            words = _split({"Regex": QWEN_WORDS[rule]}, "Isolated")
            pre_tokenizer = {"type": "Sequence", "pretokenizers": [words, pre_tokenizer]}
    else:
        model |= {"fuse_unk": True, "byte_fallback": True}
        steps = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        decoder = {"type": "Sequence", "decoders": steps}
        if rule == "gemma":
            model["unk_token"] = unk_token
            normalizer = _replace(" ", "▁")
            pre_tokenizer = _split({"String": " "}, "MergedWithPrevious")
        else:
            scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
            pre_tokenizer = {
                "type": "Metaspace",
                "replacement": "▁",
                "prepend_scheme": scheme,
                "split": False,
            }
    return file | {
        "added_tokens": [],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "model": model,
        "decoder": decoder,
    }


def _split(pattern: Json, behavior: str) -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
