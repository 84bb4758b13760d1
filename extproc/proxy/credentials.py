"""The gRPC port's TLS credentials, which follow their files."""

import threading
from typing import Any

import grpc

from extproc.config.schema import TlsConfig
from extproc.config.tls import TlsFiles, check_dates, read_tls
from extproc.errors import ConfigError
from extproc.logs import fields, log


def server_credentials(tls: TlsConfig) -> Any:
    """For grpcio, whose own threads ask before each handshake. Open connections are not affected."""
    certificates = Certificates(tls)
    return grpc.dynamic_ssl_server_credentials(
        _configuration(certificates.files),
        lambda: _configuration(certificates.files) if certificates.renew() else None,
        bool(tls.client_ca),
    )


def _configuration(files: TlsFiles) -> Any:
    return grpc.ssl_server_certificate_configuration([(files.key, files.cert)], files.client_ca)


class Certificates:
    """The last files that could be used.

    An expired certificate is logged and still served: gateways do not verify it, and some fail closed.
    """

    def __init__(self, tls: TlsConfig) -> None:
        self._tls = tls
        self._lock = threading.Lock()
        self._logged: str | None = None
        self.files = read_tls(tls)
        self._check_dates()

    def renew(self) -> bool:
        """Reads the files again, and returns whether there are new ones to use."""
        with self._lock:
            try:
                files = read_tls(self._tls)
            except ConfigError as error:
                self._log_once(f"{error}. The last certificate stays in use")
                return False
            is_changed, self.files = files != self.files, files
            self._check_dates()
            if is_changed:
                log.info("reloaded the TLS certificate", extra=fields(cert=self._tls.cert))
            return is_changed

    def _check_dates(self) -> None:
        try:
            check_dates(self._tls, self.files)
            self._logged = None
        except ConfigError as error:
            self._log_once(str(error))

    def _log_once(self, problem: str) -> None:
        if problem != self._logged:
            self._logged = problem
            log.error(problem)
