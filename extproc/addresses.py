"""Network addresses as people write them, and as sockets want them."""

import ipaddress
import re

_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,252})")
_WILDCARDS = ("*", "0.0.0.0", "::")


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_wildcard(host: str) -> bool:
    return host in _WILDCARDS


def is_loopback(host: str) -> bool:
    return host == "localhost" or (is_ip(host) and ipaddress.ip_address(host).is_loopback)


def reachable(listen: str) -> str:
    """Where a client on this machine finds a server that listens on `listen`."""
    host, port = split(listen)
    return join({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def parse_address(text: object) -> str:
    """`host:port` in the form that Envoy compares, from the usual spellings."""
    bare = str(text).strip().lower().removeprefix("http://").rstrip("/").removesuffix("/v1")
    if bare.startswith("https://"):
        raise ValueError(f"{text!r} uses https; write host:port, and for engines set endpoint_tls")
    host, colon, port = bare.rpartition(":")
    if not colon or not (port.isascii() and port.isdigit()):
        raise ValueError(f"{text!r} is not host:port; write it like 10.0.0.1:8000")
    if not 0 < int(port) < 65536:
        raise ValueError(f"{text!r} has a port outside 1 to 65535")
    if ":" in host and not (host.startswith("[") and host.endswith("]")):
        raise ValueError(f"{text!r} is not host:port; an IPv6 address goes in brackets, like [::1]:8000")
    host = host.removeprefix("[").removesuffix("]")
    if is_ip(host):
        host = str(ipaddress.ip_address(host))
    elif not _HOST_NAME.fullmatch(host) or not all(
        0 < len(part) < 64 for part in host.rstrip(".").split(".")
    ):
        raise ValueError(f"{text!r} has no valid host; write it like 10.0.0.1:8000 or vllm-1:8000")
    elif host.replace(".", "").isdigit():
        raise ValueError(f"{text!r} has no valid IP address; write it like 10.0.0.1:8000")
    return join(host, int(port))


def parse_listen(text: object) -> str:
    """Also takes `:PORT` and `*:PORT`, for every interface."""
    return parse_address(re.sub(r"^\*?:(?=\d+/?$)", "0.0.0.0:", str(text).strip()))


def parse_socket(text: object) -> str:
    """A ZMQ address. `tcp://*:PORT`, as in vLLM's own flag, comes back with the host 0.0.0.0."""
    bare = str(text).strip()
    if bare.startswith("ipc://") and len(bare) > len("ipc://"):
        return bare
    if bare.lower().startswith("tcp://"):
        bare = bare[len("tcp://") :]
    if "://" not in bare:
        try:
            return "tcp://" + parse_listen(bare)
        except ValueError:
            pass
    raise ValueError(f"{text!r} is not a ZMQ address; write it like tcp://10.0.0.1:5557")


def socket_host(url: str) -> str | None:
    return split(url.removeprefix("tcp://"))[0] if url.startswith("tcp://") else None


def move_socket(url: str, host: str | None = None, port_offset: int = 0) -> str:
    if not url.startswith("tcp://"):
        return url
    old_host, port = split(url.removeprefix("tcp://"))
    return "tcp://" + join(host or old_host, port + port_offset)
