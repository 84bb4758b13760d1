import random

from tokenizers import Tokenizer

from fleetsim.tiny_model import words, write_tiny_model


def test_a_word_is_one_token_and_any_text_survives(tmp_path):
    tokenizer = Tokenizer.from_file(str(write_tiny_model(tmp_path) / "tokenizer.json")).compile()
    assert len(tokenizer.encode(" " + words(random.Random(1), 5000)).ids) == 5000
    awkward = "naïve 日本語 \t\x00 ½\n"
    assert tokenizer.decode(tokenizer.encode(awkward).ids) == awkward
