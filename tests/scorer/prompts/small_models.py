"""Small tokenizers and chat templates in the manner of real ones, and text that tells them apart."""

import json
import random
import re
from collections import Counter
from functools import cache
from itertools import pairwise

from scorer.prompts import Model, ModelSettings, parse_body
from scorer.prompts.tokenizer.split_points import WORD_PATTERNS

BITS = [
    *("the", "tide", "harbour", "Pilot", "camelCase", "I'LL", "don't", "we've", "a", "é", "e\u0301", "ﬁ"),
    *(
        "12",
        "1234567",
        "3.5",
        "½",
        "²",
        "你好",
        "世界。",
        "Привет",
        "नमस्ते",
        "한글",
        "🙂",
        "\u212b",
        "▁",
        "\0",
    ),
    *(" ", " ", " ", " ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u2028"),
    *(".", ",", "/", "<", ">", "|", "[", "{{", '"', "\\", "<|im_", "start|>", "<|im_start|>", "<|im_end|>"),
    *("<s>", "</s>", "[INST]", "<start_of_turn>", "<think>", "<pad>", "<mask>", "<|endoftext|>", "<left>"),
]
SPECIALS = [
    *("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>"),
    *("<|eot_id|>", "[INST]", "[/INST]", "<start_of_turn>", "<end_of_turn>"),
]

CHATML = """\
{%- set ns = namespace(last_user=-1) %}
{%- for m in messages[::-1] %}
    {%- if m.role == 'user' and not m.content.startswith('<tool') %}
        {%- set ns.last_user = messages | length - 1 - loop.index0 %}{% break %}
    {%- endif %}
{%- endfor %}
{% if tools %}
<|im_start|>system
    {% for tool in tools %}
{{ tool | tojson }}
    {% endfor %}
<|im_end|>
{% endif %}
{% for m in messages %}
    {{- '<|im_start|>' + m['role'] + '\\n' }}
    {%- if m.get('reasoning_content') and loop.index0 > ns.last_user %}
        {{- '<think>' ~ m.reasoning_content.strip('\\n') ~ '</think>' }}
    {%- endif %}
    {%- generation %}{{ m.content }}{% endgeneration %}
    {%- for call in m.tool_calls %}
        {{- '\\n%s(%s)' % (call.function.name, call.function.arguments | tojson(sort_keys=true)) }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{{ '<think></think>' * 2 if enable_thinking is false }}
{%- endif %}
"""
LLAMA3 = """\
{{- bos_token }}
{%- if date_string is not defined %}{% set date_string = strftime_now('%Y')[:2] %}{% endif %}
{%- set system = messages[0]['content'] | trim if messages[0]['role'] == 'system' else '' %}
{%- set messages = messages[1:] if messages[0]['role'] == 'system' else messages %}
{{- '<|start_header_id|>system<|end_header_id|>\\n\\nToday: ' + date_string + '\\n' }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=4) | indent(2) }}{% endfor %}
{{- system + '<|eot_id|>' }}
{%- for message in messages %}
    {%- set header | upper %}{{ 'ipython' if message.role == 'tool' else message.role }}{% endset %}
    {{- '<|start_header_id|>' + header + '<|end_header_id|>\\n\\n' + message['content'] | trim }}
    {%- if 'tool_calls' in message %}
        {%- for name, value in message.tool_calls[0].function.arguments.items() %}
            {{- name + '=' }}{{ value }}{{ ', ' if not loop.last }}
        {%- endfor %}
    {%- endif %}
    {{- '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}
"""
MISTRAL = """\
{%- set users = messages | selectattr('role', 'equalto', 'user') | list %}
{{- bos_token }}
{%- for message in messages if message.role != 'system' %}
    {%- if message.role == 'user' %}
        {%- if tools is not none and message == users[-1] %}
            {{- '[TOOLS] ' + tools | map(attribute='function.name') | join(', ') }}
        {%- endif %}
        {{- '[INST] ' + message.content | replace('\\t', ' ') + '[/INST]' }}
    {%- elif message.role == 'tool' %}
        {%- if message.tool_call_id | length != 9 %}{{ raise_exception('ids have 9 letters') }}{% endif %}
        {{- '[RESULT] {}'.format(message.content | string) }}
    {%- else %}
        {{- ' ' + message.content + (message.tool_calls | tojson if message.tool_calls else '') + eos_token }}
    {%- endif %}
{%- endfor %}
"""
GEMMA = """\
{%- macro show(parts) %}
    {%- if parts is string %}{{ parts | trim }}
    {%- else %}
        {%- for part in parts %}{{ '<image>' if part.type == 'image' else part.text | trim }}{% endfor %}
    {%- endif %}
{%- endmacro %}
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}{{ raise_exception('system must lead') }}{% endif %}
    {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\\n' }}
    {{- show(message.content) }}{{ '<end_of_turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}
"""
TEMPLATES = {"chatml": CHATML, "llama3": LLAMA3, "mistral": MISTRAL, "gemma": GEMMA}


def awkward_text(rng, most=30):
    return "".join(rng.choices(BITS, k=rng.randint(0, most)))


def _byte_level(use_regex, add_prefix_space=False):
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _split_then_bytes(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, _byte_level(False)]}


_DIGITS = {
    "type": "Sequence",
    "pretokenizers": [{"type": "Digits", "individual_digits": True}, _byte_level(True)],
}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _MARK_SPACES]}
_GENERIC = "PreTrainedTokenizerFast"
# Name: the class, the file's steps, and more of tokenizer_config.json. The files of named classes hold
# other steps than the class brings, so that following the file gives wrong ids.
KINDS = {
    "gpt2": ("GPT2Tokenizer", {"pre_tokenizer": _DIGITS}, {}),
    "gpt2-prefix": ("GPT2TokenizerFast", {"pre_tokenizer": _DIGITS}, {"add_prefix_space": True}),
    "qwen2": ("Qwen2Tokenizer", {"pre_tokenizer": _DIGITS}, {"added_tokens_decoder": True}),
    "qwen3_5": ("Qwen3_5Tokenizer", {"pre_tokenizer": _DIGITS}, {}),
    "llama": ("LlamaTokenizer", {"normalizer": _PREPEND}, {"add_bos_token": False}),
    "llama-legacy": (
        "LlamaTokenizerFast",
        {"normalizer": _PREPEND},
        {"legacy": True, "added_tokens_decoder": True},
    ),
    "llama-bare": ("LlamaTokenizer", {"normalizer": _PREPEND}, {"add_prefix_space": False}),
    "gemma": ("GemmaTokenizer", {"normalizer": _PREPEND}, {"added_tokens_decoder": True}),
    "generic": (_GENERIC, {"pre_tokenizer": _split_then_bytes(WORD_PATTERNS["llama3"])}, {}),
    "generic-tekken": (_GENERIC, {"pre_tokenizer": _split_then_bytes(WORD_PATTERNS["tekken"])}, {}),
    "generic-o200k": (_GENERIC, {"pre_tokenizer": _split_then_bytes(WORD_PATTERNS["o200k"])}, {}),
    "generic-digits": (_GENERIC, {"pre_tokenizer": _DIGITS}, {"split_special_tokens": True}),
    "generic-lines": (_GENERIC, {"pre_tokenizer": _split_then_bytes(r"[^\n]+")}, {}),
    "generic-prepend": (_GENERIC, {"normalizer": _PREPEND}, {"pad_token": "<pad>"}),
}


def _byte_symbols():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {byte: chr(256 + at) for at, byte in enumerate(others)}


@cache
def _train(byte_level):
    """A vocabulary and merges. Byte-level ones run across words, so that any wrong split shows."""
    rng = random.Random(0)
    texts = [re.sub(r"<[^<>]+>|\0", "", awkward_text(rng, 12)) for _ in range(150)]
    texts += ["\n\n1. the  12 tide ½", "the tide\nthe harbour a tide"] * 5
    if byte_level:
        symbols = _byte_symbols()
        alphabet = list(symbols.values())
        words = [[symbols[byte] for byte in text.encode()] for text in texts]
    else:
        texts = [text.replace(" ", "▁").replace("🙂", "") for text in texts]
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + sorted(set("".join(texts)))
        words = [list(word) for text in texts for word in re.findall(r"[▁\n]*[^▁\n]*", text)]
    merges = []
    for _ in range(160):
        pair = Counter(pair for word in words for pair in pairwise(word)).most_common(1)[0][0]
        merges.append(list(pair))
        for word in words:
            at = 0
            while at < len(word) - 1:
                if word[at] == pair[0] and word[at + 1] == pair[1]:
                    word[at : at + 2] = ["".join(pair)]
                at += 1
    tokens = dict.fromkeys([*SPECIALS[:3], *alphabet, *map("".join, merges)])
    return {token: number for number, token in enumerate(tokens)}, merges


def added_token(content, **flags):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"content": content} | plain | flags


def write_tokenizer(folder, kind="gpt2", more_tokens=(), **config):
    """Every kind puts <s> first when special tokens are added."""
    tokenizer_class, steps, kind_config = KINDS[kind]
    byte_level = "pre_tokenizer" in steps
    vocab, merges = _train(byte_level)
    tokens = [added_token(content, rstrip=content == "<|eot_id|>") for content in SPECIALS]
    tokens += [added_token("<think>", special=False, normalized=True), added_token("<left>", lstrip=True)]
    # The first three are in the vocabulary.
    added = [
        {"id": at if at < 3 else len(vocab) + at - 3} | token
        for at, token in enumerate([*tokens, *more_tokens])
    ]
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    fallback = {} if byte_level else {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    definition = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": None,
        "pre_tokenizer": None,
        **steps,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": _byte_level(True) if byte_level else None,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, **fallback},
    }
    config = (
        {"tokenizer_class": tokenizer_class, "bos_token": "<s>", "eos_token": "</s>"} | kind_config | config
    )
    if config.get("added_tokens_decoder") is True:
        config["added_tokens_decoder"] = {
            token["id"]: {key: value for key, value in token.items() if key != "id"} for token in added
        }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def load(folder, **settings):
    return Model.load(ModelSettings(name="small", tokenizer=str(folder), **settings))


def body(api="chat/completions", **fields):
    return parse_body(f"/v1/{api}", json.dumps(fields).encode())


def ids(model, /, api="chat/completions", **fields):
    (prompt,) = model.read(body(api, **fields)).prompts
    return prompt.tokens.tolist()


def text(model, /, api="chat/completions", **fields):
    return model.decode(ids(model, api, **fields))


def user(content):
    return {"role": "user", "content": content}
