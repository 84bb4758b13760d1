"""Network namespaces, since an EndpointSlice takes no loopback address. Nothing leads out of them."""

import ctypes
import os
import subprocess

from tests.tools import tool

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _return_to(descriptor):
    _check(_libc.setns(descriptor, _CLONE_NEWNET))
    os.close(descriptor)


class Network:
    """Inside `with`, this thread is in the namespace, and so are the threads and children that it starts."""

    def __init__(self):
        outer = _current()
        _check(_libc.unshare(_CLONE_NEWNET))
        self._descriptor = _current()
        _return_to(outer)
        self._outers = []
        self._links = 0
        self.ip("link set lo up")

    def __enter__(self):
        self._outers.append(_current())
        _check(_libc.setns(self._descriptor, _CLONE_NEWNET))
        return self

    def __exit__(self, *_):
        _return_to(self._outers.pop())

    def close(self):
        os.close(self._descriptor)

    def ip(self, *commands):
        with self:
            subprocess.run([tool("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def next_addresses(self, count):
        """The addresses that the next calls of `attach` will return."""
        return [f"198.51.100.{4 * (self._links + n) + 2}" for n in range(1, count + 1)]

    def attach(self, inner):
        """Joins another namespace to this one, and returns its address."""
        self._links += 1
        link, gateway, address = f"pod{self._links}", *(f"198.51.100.{4 * self._links + n}" for n in (1, 2))
        self.ip(
            f"link add name {link} type veth peer name eth0 netns /proc/{os.getpid()}/fd/{inner._descriptor}",
            f"address add {gateway}/30 dev {link}",
            f"link set {link} up",
        )
        inner.ip(f"address add {address}/30 dev eth0", "link set eth0 up", f"route add default via {gateway}")
        return address
