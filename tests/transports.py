"""Runs tests on both transports, with no code in the tests.

That goes for a test that is marked `both_transports` or asks for the fixture `transport`. With `--full` it
goes for every test in `tests/e2e` or in a file that calls `start_router`, unless it is marked
`one_transport`. `-k nghttp2` picks one half.
"""

from functools import cache, partial
from pathlib import Path

import pytest

from fleetsim.stack.processes import TRANSPORT_VARIABLE

TRANSPORTS = ("grpcio", "nghttp2")

_teardowns = []


@cache
def _starts_routers(path):
    return path.is_relative_to(Path(__file__).parent / "e2e") or "start_router(" in path.read_text()


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    depends_on_it = test.get_closest_marker("both_transports") or "transport" in metafunc.fixturenames
    is_in_matrix = _starts_routers(test.path) and not test.get_closest_marker("one_transport")
    if depends_on_it or (metafunc.config.getoption("full") and is_in_matrix):
        metafunc.parametrize("_chosen_transport", TRANSPORTS, indirect=True, scope="module")


def pytest_fixture_setup(fixturedef, request):
    """A module's fixtures may hold a router, so they are made again for the second transport."""
    if fixturedef.scope == "module" and fixturedef.argname != "_chosen_transport":
        _teardowns.append(partial(fixturedef.finish, request))


@pytest.fixture(scope="module", autouse=True)
def _chosen_transport(request):
    name = getattr(request, "param", None)
    with pytest.MonkeyPatch.context() as patch:
        if name:
            patch.setenv(TRANSPORT_VARIABLE, name)
        yield name
    while _teardowns:
        _teardowns.pop()()


@pytest.fixture
def transport(_chosen_transport):
    return _chosen_transport
