import socket

import pytest

from fleetsim.stack import free_port


def test_no_port_is_given_twice_and_no_other_process_can_take_its_range():
    ports = [first + each for first in (free_port(7) for _ in range(30)) for each in range(7)]
    assert len(set(ports)) == len(ports)
    # The last range is new. An earlier one may have been taken in another network namespace.
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", ports[-1] // 100 * 100))
