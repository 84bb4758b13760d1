"""A small tokenizer and chat template made on the spot, so that the demo and tests download nothing."""

import json
import random
from pathlib import Path
from typing import Any

import click

_WORDS = (  # noqa: SIM905 - a list literal would take a line for each word
    "the a an of to in on at by for with from into over under near and or but if then when while because "
    "is are was were be has have had can will may must should does did not no yes all some any each every "
    "we you they he she it this that these those our your their what which who how why where here there "
    "river harbor bridge garden forest valley island desert meadow canyon glacier village market station "
    "tower window door floor roof table chair lamp clock mirror ladder basket bottle candle hammer needle "
    "apple bread cheese honey lemon olive pepper rice salt soup sugar tea tomato walnut water wheat "
    "badger beetle crane dolphin eagle falcon fox heron horse lizard otter owl rabbit salmon spider whale "
    "red green blue yellow black white silver golden quiet loud quick slow warm cold early late old new "
    "small large narrow wide heavy light smooth rough bright dark empty full simple strange careful ready "
    "walk carry build open close find keep leave bring send read write count draw paint cook mend plant "
    "watch listen answer ask explain compare measure choose follow cross climb sail gather divide return "
    "morning evening night summer winter spring autumn rain snow wind cloud storm shadow stone sand fire "
    "letter number story map list note plan price reason result question message order report city weather "
    "one two three four five six seven eight nine ten first second third last next more less most often "
    "hello world please thanks today tomorrow help helpful system user assistant tool call name type text"
).split()

_SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")

CHAT_TEMPLATE = """\
{%- if tools %}
{{- '<|im_start|>system\\nTools:\\n' }}
{%- for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
{{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>' + call.function.name + ' ' + call.function.arguments | tojson + '</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def words(rng: random.Random, count: int) -> str:
    """Text of `count` words, each of which is one token after a space."""
    return " ".join(rng.choices(_WORDS, k=count))


def write_tiny_model(folder: Path) -> Path:
    """Write the tokenizer files of a model into `folder`, the same bytes every time, and return it."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1), encoding="utf-8")
    return folder


def _byte_symbols() -> list[str]:
    """The printable character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]


def _tokenizer() -> dict[str, Any]:
    symbols = _byte_symbols()
    vocab = {token: index for index, token in enumerate([*_SPECIAL_TOKENS, *symbols])}
    merges = []
    # Words grow from the left. Those after a space rank first, so no other merge can split them.
    for word in [symbols[ord(" ")] + word for word in _WORDS] + _WORDS:
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab:
                vocab[word[:end]] = len(vocab)
                merges.append([word[: end - 1], word[end - 1]])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": vocab[token], "content": token, "special": True, **plain} for token in _SPECIAL_TOKENS
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    """Write the tiny model's tokenizer files into FOLDER."""
    click.echo(write_tiny_model(folder))


if __name__ == "__main__":
    main()
