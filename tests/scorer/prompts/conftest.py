import pytest

from scorer.prompts.tokenizer.encoder import Encoder
from tests.scorer.prompts.small_models import CHATML, load, write_tokenizer


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), chat_template=CHATML)


@pytest.fixture
def model(folder):
    return load(folder)


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Cut wherever a cut is allowed, so that short texts try as many cuts as long ones."""
    monkeypatch.setattr(Encoder, "shortest_piece", 1)
    monkeypatch.setattr(Encoder, "long_piece", 1)
