"""A tokenizer of Gemma's class, built here because downloading Gemma's own needs an account.

The cost comes from the class: byte-fallback BPE over a quarter of a million entries, with spaces replaced and
the text not split into words. The entries are those of XLM-RoBERTa's multilingual SentencePiece model.
"""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

SOURCE = "FacebookAI/xlm-roberta-base"

_SPECIAL_TOKENS = ("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>")
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<start_of_turn>' + message.role + '\\n' + message.content | trim + '<end_of_turn>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)


def write_gemma_class(folder: Path) -> Path:
    source = json.loads(Path(hf_hub_download(SOURCE, "tokenizer.json")).read_bytes())
    scored = sorted(source["model"]["vocab"], key=lambda entry: -entry[1])
    special = {token["content"] for token in source["added_tokens"]}
    pieces = [piece for piece, _ in scored if piece not in special]
    # Gemma has entries for indentation, which code is full of.
    white_space = [mark * length for mark in "▁\n\t" for length in range(1, 32)]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = dict.fromkeys([*_SPECIAL_TOKENS, *fallback, *pieces, *white_space])
    vocab = {token: number for number, token in enumerate(tokens)}
    # As in SentencePiece's BPE, any two entries that make a third are a merge, the most frequent first.
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in dict.fromkeys([*pieces, *white_space])
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocab[token], "content": token, "special": True, **plain} for token in _SPECIAL_TOKENS
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": None,
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": merges,
            "byte_fallback": True,
            "unk_token": "<unk>",
        },
    }
    config = {"tokenizer_class": "GemmaTokenizer", "chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder
