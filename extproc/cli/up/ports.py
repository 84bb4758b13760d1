"""Chooses ports that neither another program nor another `up` has."""

import socket
import sys
from contextlib import ExitStack

from extproc import addresses
from extproc.errors import cannot_listen


def reserve(key: str, address: str, held: ExitStack, may_move: bool = False) -> str:
    """Returns the address, or with `may_move` the next free one in steps of ten ports.

    A child takes its port only later, and gives it up while it restarts. So we hold a Unix socket that is
    named after the address, which Linux frees however we end.
    """
    host, first = addresses.split(address)
    for port in range(first, first + (1000 if may_move else 1), 10):
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, port), family=family).close()
            if sys.platform == "linux":
                held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0prefixroute {host} {port}")
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]
        else:
            return addresses.join(host, port)
    raise cannot_listen(key, address, cause)
