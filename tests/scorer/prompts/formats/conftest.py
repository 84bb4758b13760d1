import pytest

from bench.agents.downloads import Unavailable
from tests.scorer.prompts.formats.families import write_family
from tests.scorer.prompts.small_models import load
from tests.tools import missing


@pytest.fixture(scope="module")
def family_folder(family, tmp_path_factory):
    """The folder of the family that the module's `family` fixture names."""
    try:
        return write_family(family, tmp_path_factory.mktemp(family))
    except Unavailable as error:
        missing(str(error))


@pytest.fixture(scope="module")
def family_model(family_folder):
    return load(family_folder)
