"""Reads and checks the gRPC port's certificates."""

import ssl
from pathlib import Path

from extproc.config.schema import TlsConfig
from extproc.errors import ConfigError


def read_tls(tls: TlsConfig) -> tuple[bytes, bytes, bytes | None]:
    """(key, certificate, client CA). gRPC would report a bad file only as a port that it cannot bind."""
    try:
        check = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        check.load_cert_chain(tls.cert, tls.key, password=b"")
        if tls.client_ca:
            check.load_verify_locations(tls.client_ca)
    except OSError as error:
        files = ", ".join(filter(None, (tls.cert, tls.key, tls.client_ca)))
        raise ConfigError(
            f"tls: cannot use {files} ({error.strerror}); give PEM files, with the cert's key unencrypted"
        ) from None
    client_ca = Path(tls.client_ca).read_bytes() if tls.client_ca else None
    return Path(tls.key).read_bytes(), Path(tls.cert).read_bytes(), client_ca
