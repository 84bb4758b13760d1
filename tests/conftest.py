import gc

import pytest
from hypothesis import HealthCheck, settings

from fleetsim.tiny_model import write_tiny_model
from scorer.prompts import Model, ModelSettings

pytest_plugins = ["tests.transports", "tests.forks"]

# These take longest, so they start first. The short files that follow fill the workers' gaps.
FIRST = (
    "tests/deploy/test_containers.py",
    "tests/e2e/test_sick_engines.py",
    "tests/kubernetes",
    "tests/scorer/prompts/test_transformers.py",
    "tests/e2e",
    "tests/bench",
    "tests/deploy",
    "tests/fleetsim",
    "tests/scorer/prompts",
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="Run every test that starts a router on both transports, and start each process afresh.",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each worker imports every test, and the garbage collector would walk all that again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*map(item.nodeid.startswith, FIRST), True].index(True))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    return Model.load(ModelSettings(name="tiny", tokenizer=str(tiny_folder)))
