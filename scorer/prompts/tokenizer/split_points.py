"""Places where a text can be cut, so that encoding the pieces gives the ids of the whole.

There are two kinds, each used only where the tokenizer's definition proves it:
- before the *turn token*, an added token that the chat template writes in every turn;
- between a letter and a space.
"""

import re
from collections.abc import Iterator

from scorer.prompts.settings import Json
from scorer.prompts.tokenizer.hf_classes import QWEN_WORDS

# These are letters in every Unicode version, and NFC leaves them alone.
_LETTER = "[a-zA-Zà-öø-ÿα-ωа-яא-תا-غぁ-ゖァ-ヺ一-龥가-힣]"  # fmt: skip
WORD_END = re.compile(f" (?<={_LETTER} )")
"""Finds a space that follows a letter."""
LAST_WORD_END = re.compile(f".*{_LETTER}(?=[ \n])", re.DOTALL)
"""Ends at the last letter before a space or a line break.

A cut before a line break is safe only for the text before it, as the rest may gain a leading space.
"""
_SPANS_WORD_END = re.compile(f"[ ▁\n](?<={_LETTER}.)", re.DOTALL)
_ENDS_IN_LETTER = re.compile(f"{_LETTER}\\Z")

_MAX_JOINING_CHARACTERS = 40  # with more of them before a space in some token, few words would be split off

_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SUFFIX"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SUFFIX"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# In each of these every character is part of a match, none runs from a letter into white space, and
# none looks behind.
WORD_PATTERNS = {
    **QWEN_WORDS,
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "llama3": QWEN_WORDS["qwen2"].replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
    "tekken": _CASED_WORDS.replace("SUFFIX", "").replace("DIGITS", r"\p{N}"),
    "o200k": _CASED_WORDS.replace("SUFFIX", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("DIGITS", r"\p{N}{1,3}"),
}
# DeepSeek splits off digits, then Chinese and Japanese, and then words. The same holds for each step, except
# that text between matches stays together. No letter is in such text after the last step.
_DEEPSEEK_PATTERNS = (
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)


def turn_token(definition: Json, sample: str) -> str | None:
    """The most frequent added token of a rendered chat that is matched wherever its text stands."""
    added = definition["added_tokens"]
    present = [token for token in added if token["content"] in sample]
    normalizes = any(_steps(definition.get("normalizer"), "normalizers"))
    for token in sorted(present, key=lambda token: -sample.count(token["content"])):
        text: str = token["content"]
        if (token["normalized"] and normalizes) or token["lstrip"] or token["single_word"]:
            continue
        if text[0] not in "<[":
            continue
        starts = tuple(text[:length] for length in range(1, len(text)))
        others = (other["content"] for other in added)
        if not any((text in other and text != other) or other.endswith(starts) for other in others):
            return text
    return None


def separator(definition: Json) -> str:
    """An added token that is matched whatever follows it, and that strips nothing. It may be empty."""
    added = definition["added_tokens"]
    for token in added:
        text: str = token["content"]
        if token["normalized"] or token["rstrip"] or token["single_word"]:
            continue
        if not any(other["content"].startswith(text) and other is not token for other in added):
            return text
    return ""


def cuts_at_word_ends(definition: Json) -> bool:
    if definition.get("piece_normalizer") or definition["model"].get("dropout"):
        return False
    normalizers = list(_steps(definition.get("normalizer"), "normalizers"))
    splitters = list(_steps(definition.get("pre_tokenizer"), "pretokenizers"))
    splits_words = all(step["type"] == "NFC" for step in normalizers) and _splits_words(splitters)
    for token in definition["added_tokens"]:
        text = token["content"]
        # "▁" stands for a space only in tokenizers of SentencePiece's kind. In DeepSeek's it is text.
        if token["single_word"] or _SPANS_WORD_END.search(text.replace("▁", "_") if splits_words else text):
            return False
        if token["rstrip"] and _ENDS_IN_LETTER.search(text):
            return False
        # Normalizing can turn such a token into one that spans a word end.
        if token["normalized"] and not text.isascii() and re.search(r"\S\s", text):
            return False
    return splits_words or (
        _marks_spaces(normalizers, splitters) and _never_merges_words(definition["model"])
    )


def with_words_split(definition: Json) -> Json:
    """Returns a tokenizer that gives the same ids faster, if this one is of SentencePiece's kind.

    Such a tokenizer merges a whole text as one word. If the text is first split where no token could span,
    the words are short and repeat, so the tokenizer's own word cache serves them.
    """
    model = definition["model"]
    splitters = list(_steps(definition.get("pre_tokenizer"), "pretokenizers"))
    if definition.get("version", "1.0") != "1.0" or not _merges_show_in_vocabulary(model):
        return definition
    if any(step["type"] not in ("Metaspace", "Split") for step in splitters):
        return definition
    joining = {
        char for token in model["vocab"] if "▁" in token[1:] for char in re.findall("(?s)[^▁](?=▁)", token)
    }
    if len(joining) > _MAX_JOINING_CHARACTERS:
        return definition
    listed = "".join(f"\\x{{{ord(char):x}}}" for char in sorted(joining))
    word = f"▁*(?:[{listed}]▁*|[^▁])+" if joining else "▁*[^▁]+"
    split = {"type": "Split", "pattern": {"Regex": word}, "behavior": "Isolated", "invert": False}
    return definition | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splitters, split]}}


def _steps(step: Json | None, key: str) -> Iterator[Json]:
    if step and step["type"] == "Sequence":
        for inner in step[key]:
            yield from _steps(inner, key)
    elif step:
        yield step


def _splits_words(splitters: list[Json]) -> bool:
    """Whether the text is first split at every word end. Later steps see one word at a time."""
    if any(step["type"] not in ("Digits", "ByteLevel", "Split") for step in splitters):
        return False
    first = next((step for step in splitters if step["type"] != "Digits"), None)
    if first is None:
        return False
    if first["type"] == "ByteLevel":
        return bool(first.get("use_regex", True))
    if tuple(map(_isolated_pattern, splitters[:3])) == _DEEPSEEK_PATTERNS:
        return True
    # Keeping only the matches is the same as isolating them, where every character is part of a match.
    if first.get("behavior") == "Removed" and first.get("invert"):
        first = first | {"behavior": "Isolated", "invert": False}
    return _isolated_pattern(first) in WORD_PATTERNS.values()


def _isolated_pattern(step: Json) -> str:
    """The regular expression whose matches a step splits off, with its line breaks escaped."""
    if step.get("behavior") != "Isolated" or step.get("invert"):
        return ""
    return str(step["pattern"].get("Regex", "")).replace("\r", r"\r").replace("\n", r"\n")


def _marks_spaces(normalizers: list[Json], splitters: list[Json]) -> bool:
    """Whether spaces become the SentencePiece mark, and a piece that starts with one gains nothing."""
    if not normalizers:
        return [(step["type"], step.get("replacement")) for step in splitters] == [("Metaspace", "▁")]
    space = {"String": " "}
    return normalizers == [{"type": "Replace", "pattern": space, "content": "▁"}] and all(
        step["type"] == "Split" and step["pattern"] == space and not step.get("invert") for step in splitters
    )


def _never_merges_words(model: Json) -> bool:
    if not _merges_show_in_vocabulary(model):
        return False
    vocab = model["vocab"]
    return ("\n" in vocab or "<0x0A>" in vocab) and not _SPANS_WORD_END.search("\0".join(vocab))


def _merges_show_in_vocabulary(model: Json) -> bool:
    """Whether two characters can end up in one token only if some token spells them side by side."""
    if model.get("type") != "BPE" or not model.get("byte_fallback") or "▁" not in model["vocab"]:
        return False
    if any(
        model.get(key)
        for key in ("ignore_merges", "dropout", "continuing_subword_prefix", "end_of_word_suffix")
    ):
        return False
    # A merge with a byte token or the unknown token could hide any character.
    unknown = model.get("unk_token") or "<unk>"
    return not any(
        ("<0x" in token and len(token) > len("<0x00>")) or (unknown in token and token != unknown)
        for token in model["vocab"]
    )
