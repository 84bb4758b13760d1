"""Pieces and their cache against one fresh encode of the whole text."""

import json
import random
import tracemalloc
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from scorer.prompts.budget import Budget
from scorer.prompts.byte_cache import ByteCache
from scorer.prompts.tokenizer.files import read_model
from scorer.prompts.tokenizer.hf_encoder import HfEncoder
from scorer.prompts.tokenizer.id_cache import IdCache
from scorer.prompts.tokenizer.split_points import with_words_split
from scorer.prompts.tokenizer.variants import HfVariants
from tests.scorer.prompts.small_models import KINDS, added_token, awkward_text, write_tokenizer

SAMPLE = "<|im_start|>a<|im_start|>b<|im_start|><|eot_id|><|eot_id|><left><think>"
# Each of these makes some cut wrong, unless it is noticed.
TRAPS = {
    "none": [],
    "holds the turn token": [added_token("<|im_start|>the"), added_token(".<|im_start|>")],
    "runs into the turn token": [added_token("tide<|")],
    "spans a word end": [added_token("the tide")],
    "spans a line break": [added_token("a\nthe")],
    "strips after a letter": [added_token("harbour", rstrip=True)],
    "whole word": [added_token(" a", single_word=True)],
    "white space": [added_token("\n\n"), added_token("  ", normalized=True)],
}


def definition_of(folder):
    variants = HfVariants(str(folder), read_model(str(folder), None).data)
    return variants.definition(variants.names[0])


def encoders(folder):
    definition = definition_of(folder)
    return HfEncoder(definition, SAMPLE), Tokenizer.from_str(json.dumps(definition)).compile()


def random_text(rng, trap=()):
    bits = [
        "<|im_start|>",
        "<|eot_id|>",
        "the tide a",
        "tide<|im_start|>",
        *(token["content"] for token in trap),
    ]
    return "".join(rng.choice([awkward_text(rng, 4), rng.choice(bits)]) for _ in range(rng.randint(0, 12)))


@pytest.mark.parametrize("trap", TRAPS)
@pytest.mark.parametrize("kind", KINDS)
def test_pieces_give_the_ids_of_a_fresh_encode(tmp_path, tiny_pieces, kind, trap):
    ours, fresh = encoders(write_tokenizer(tmp_path, kind, TRAPS[trap]))
    rng = random.Random(f"{kind} {trap}")
    for _ in range(100):
        text = random_text(rng, TRAPS[trap])
        for special in (True, False, True):
            prompt = ours.encode(text, special, rng.choice([None, "salt"]), Budget())
            assert prompt.tokens.tolist() == fresh.encode(text, add_special_tokens=special).ids, text
            assert prompt.unknown_tokens == 0
        # The ids of a head hold whatever text follows it.
        head = ours.encode(text + "?", True, None, Budget(), known=len(text))
        whole = fresh.encode(text + random_text(rng, TRAPS[trap])).ids
        assert head.tokens.tolist() == whole[: len(head.tokens)], text
        assert head.unknown_tokens > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_span_holds_only_where_its_text_and_its_cut_come_again(tmp_path, tiny_pieces, kind):
    ours, fresh = encoders(write_tokenizer(tmp_path, kind))
    ours.shortest_span = 60
    find, found = ours.cache.span, []
    ours.cache.span = lambda *place: found.append(find(*place)) or found[-1]
    rng = random.Random(kind)
    for _ in range(4):
        stem = "".join(random_text(rng) + rng.choice(["<|im_start|>", "the tide "]) for _ in range(4))[:400]
        for text in (stem, stem, *(stem[:end] + rng.choice("sa <") for end in range(len(stem)))):
            assert ours.encode(text, True, None, Budget()).tokens.tolist() == fresh.encode(text).ids, text
            head = ours.encode(stem, True, None, Budget(), known=len(text) - 1)
            assert head.tokens.tolist() == fresh.encode(text).ids[: len(head.tokens)], text
    assert any(found)


@pytest.mark.parametrize("kind", KINDS)
def test_cuts_are_used_where_they_are_safe(tmp_path, kind):
    encoder, _ = encoders(write_tokenizer(tmp_path, kind))
    assert encoder.turn_token == "<|im_start|>"
    assert encoder.cuts_at_word_ends == (kind not in ("generic-lines", "generic-prepend"))


def test_a_vocabulary_that_merges_words_is_not_cut_between_them(tmp_path, tiny_pieces):
    definition = definition_of(write_tokenizer(tmp_path, "gemma"))
    merged = max(token["id"] for token in definition["added_tokens"]) + 1
    definition["model"]["vocab"]["a▁"] = merged
    definition["model"]["merges"].insert(0, ["a", "▁"])
    assert merged in HfEncoder(definition).encode("a a", False, None, Budget()).tokens


@pytest.mark.parametrize("kind", ["gemma", "llama", "llama-legacy", "generic-prepend"])
def test_splitting_words_changes_no_id(tmp_path, kind):
    definition = definition_of(write_tokenizer(tmp_path, kind))
    vocab, rng = definition["model"]["vocab"], random.Random(kind)
    definition["added_tokens"] = definition["added_tokens"][:3]
    for char in (">", "\\", "[", "\n", "好"):
        if vocab.setdefault(f"{char}▁", len(vocab)) == len(vocab) - 1:
            definition["model"]["merges"].insert(0, [char, "▁"])
    assert with_words_split(definition) != definition
    ours, fresh = HfEncoder(definition), Tokenizer.from_str(json.dumps(definition)).compile()
    for _ in range(500):
        text = awkward_text(rng)
        assert ours.encode(text, True, None, Budget()).tokens.tolist() == fresh.encode(text).ids, text


def pieces_encoded(encoder, text, salt):
    """The budget is polled once for each piece that is not in the cache."""
    polls = []
    encoder.encode(text, False, salt, Budget(lambda: polls.append(1) is None))
    return len(polls)


def test_a_shared_prefix_is_encoded_once_for_each_salt(folder):
    encoder, _ = encoders(folder)
    document = " ".join(f"{number} tides" for number in range(5000))
    pieces = pieces_encoded(encoder, f"{document} first", None)
    assert pieces > 10
    assert pieces_encoded(encoder, f"{document} second", None) == 1
    assert pieces_encoded(encoder, f"{document} third", None) == 1
    assert pieces_encoded(encoder, f"{document} first", "a") == pieces
    assert pieces_encoded(encoder, f"{document} first", "b") == pieces
    assert pieces_encoded(encoder, f"{document} first", "a") == 0


@pytest.mark.parametrize(
    ("text", "salt"),
    [("a", ""), ("你好 " * 50, "salt"), ("a" * 300 + "😀", ""), ("a", "s" * 1000 + "😀")],
    ids=["tiny entries", "Chinese", "one emoji", "long salts"],
)
def test_the_cache_keeps_to_its_size_and_keeps_what_is_used(folder, text, salt):
    encoder, _ = encoders(folder)
    encoder.cache = IdCache(ByteCache(200_000))
    encoder.encode("hot", False, None, Budget())
    tracemalloc.start()
    try:
        for number in range(1000):
            for each in (encoder, encoder.plain):
                each.encode(f"{number} {text}", False, f"{salt}{number}", Budget())
            assert pieces_encoded(encoder, "hot", None) == 0
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 220_000


def test_threads_share_a_cache_that_is_always_evicting(folder, tiny_pieces):
    ours, fresh = encoders(folder)
    ours.cache = IdCache(ByteCache(8000))
    rng = random.Random(0)
    texts = [random_text(rng) for _ in range(50)] * 20
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda text: ours.encode(text, True, None, Budget()).tokens.tolist(), texts))
    assert got == [fresh.encode(text).ids for text in texts]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("generic-lines", "generic-prepend")])
def test_windows_give_the_ids_of_a_fresh_encode(tmp_path, kind):
    ours, fresh = encoders(write_tokenizer(tmp_path, kind))
    ours._windows.window_chars, ours._windows.overlap_chars = 40, 16
    rng = random.Random(kind)
    runs = ["a", "A", "tide", "好", "你好", "é", "0", "12", " ", "\n", "'s", "/", "!", "😀", "<|im_start|>"]
    for _ in range(150):
        text = "".join(rng.choice(runs) * rng.choice([1, 30, 61]) + awkward_text(rng, 2) for _ in range(8))
        expected = fresh.encode(text, add_special_tokens=False, encode_special_tokens=ours.is_plain).ids
        assert array("I", ours.encode_piece(text)).tolist() == expected, text


@pytest.mark.parametrize("kind", ["qwen2", "gemma", "generic-o200k"])
@pytest.mark.parametrize("letters", ["好", "你好世界潮汐", "你好世界A，", "😀"])
def test_the_tokenizer_never_gets_a_huge_word(tmp_path, kind, letters):
    """It would keep 40 bytes for each byte of the word, in each thread."""
    ours, fresh = encoders(write_tokenizer(tmp_path, kind))
    text = "".join(random.Random(0).choices(letters, k=200_000))
    encode, lengths = ours._ids_of, []
    ours._ids_of = lambda window: lengths.append(len(window)) or encode(window)
    assert ours.encode(text, True, None, Budget()).tokens.tolist() == fresh.encode(text).ids
    assert max(lengths) < 40_000


def test_text_that_cannot_be_cut_ends_the_known_ids(folder):
    ours, fresh = encoders(folder)
    prompt = ours.encode("the tide is " + "a" * 10_000_000, True, None, Budget())
    assert prompt.tokens.tolist() == fresh.encode("the tide is").ids
    assert prompt.unknown_tokens > 1_000_000


@pytest.mark.parametrize("kind", ["generic-lines", "generic-prepend"])
def test_a_tokenizer_with_no_cuts_still_gives_most_of_a_long_head(tmp_path, kind):
    ours, fresh = encoders(write_tokenizer(tmp_path, kind))
    text = "the tide is high " * 1000
    whole = fresh.encode(text).ids
    ours.longest_piece = len(text) // 2
    for known in (None, len(text) // 2):
        prompt = ours.encode(text, True, None, Budget(), known)
        assert prompt.tokens.tolist() == whole[: len(prompt.tokens)]
        assert len(prompt.tokens) > 0.45 * len(whole)
        assert prompt.unknown_tokens > 0


def test_words_are_also_cut_where_a_split_keeps_only_its_matches(tmp_path, tiny_pieces):
    definition = definition_of(write_tokenizer(tmp_path, "qwen2"))
    definition["pre_tokenizer"]["pretokenizers"][0] |= {"behavior": "Removed", "invert": True}
    ours, fresh = HfEncoder(definition), Tokenizer.from_str(json.dumps(definition)).compile()
    assert ours.cuts_at_word_ends
    rng = random.Random(0)
    for text in (random_text(rng) for _ in range(200)):
        assert ours.encode(text, True, None, Budget()).tokens.tolist() == fresh.encode(text).ids, text
