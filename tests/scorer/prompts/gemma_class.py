"""A tokenizer of Gemma's class and size, for benchmarks where the gated original cannot be had."""

import json
import random

from tests.scorer.prompts.small_models import GEMMA, added_token, write_tokenizer

VOCABULARY_SIZE = 262_144
_SPECIALS = ("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>")


def write_gemma_class(folder, byte_level_tokenizer_json):
    """Takes the trained ASCII merges of a byte-level tokenizer, and fills up with made-up words.

    Text in other scripts falls back to bytes, so it gives more tokens than Gemma would.
    """
    pairs = json.loads(byte_level_tokenizer_json)["model"]["merges"]
    spelling = str.maketrans("ĠĊĉ", "▁\n\t")
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁\n\t", *map(chr, range(33, 127))]
    vocab = {token: number for number, token in enumerate([*_SPECIALS, *alphabet])}
    merges = []

    def merge(left, right):
        if left in vocab and right in vocab and left + right not in vocab:
            merges.append([left, right])
            vocab[left + right] = len(vocab)

    for pair in pairs:
        merge(*(side.translate(spelling) for side in (pair.split(" ") if isinstance(pair, str) else pair)))
    stems = [token for token in vocab if token[0] == "▁" and token[1:].isalpha()]
    endings = [token for token in vocab if token.isalpha()]
    rng = random.Random(0)
    while len(vocab) < VOCABULARY_SIZE:
        merge(rng.choice(stems), rng.choice(endings))

    config = {"bos_token": "<bos>", "eos_token": "<eos>", "added_tokens_decoder": None}
    path = write_tokenizer(folder, "gemma", chat_template=GEMMA, **config) / "tokenizer.json"
    definition = json.loads(path.read_text().replace('"<s>"', '"<bos>"'))
    definition["post_processor"]["special_tokens"]["<bos>"]["ids"] = [vocab["<bos>"]]
    definition["added_tokens"] = [{"id": vocab[token]} | added_token(token) for token in _SPECIALS]
    definition["model"] |= {"vocab": vocab, "merges": merges}
    path.write_text(json.dumps(definition))
    return folder
