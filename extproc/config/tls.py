"""Reads and checks the gRPC port's certificates, and follows their files."""

import ssl
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

from extproc.config.schema import TlsConfig
from extproc.errors import ConfigError
from extproc.logs import fields, log
from scorer.prompts.tokenizer.files import checked_file

MAX_PEM_MIB = 16


class TlsFiles(NamedTuple):
    key: bytes
    cert: bytes
    client_ca: bytes | None


def read_tls(tls: TlsConfig) -> TlsFiles:
    """Checks the files first, since gRPC would report a bad one only as a port that it cannot bind."""
    names = list(filter(None, (tls.cert, tls.key, tls.client_ca)))
    try:
        for name in names:
            checked_file(name, MAX_PEM_MIB)
        check = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        check.load_cert_chain(tls.cert, tls.key, password=b"")
        if tls.client_ca:
            check.load_verify_locations(tls.client_ca)
        client_ca = Path(tls.client_ca).read_bytes() if tls.client_ca else None
        return TlsFiles(Path(tls.key).read_bytes(), Path(tls.cert).read_bytes(), client_ca)
    except OSError as error:
        files = ", ".join(names)
        raise ConfigError(
            f"tls: cannot use {files} ({error.strerror}); give PEM files, with the cert's key unencrypted"
        ) from None


def check_dates(tls: TlsConfig, files: TlsFiles) -> None:
    """Every certificate of a chain must be valid now. A bundle of CAs needs only one that is."""
    for path, pem, is_enough in ((tls.cert, files.cert, all), (tls.client_ca, files.client_ca, any)):
        problems = _date_problems(pem) if pem else []
        if problems and not is_enough(problem is None for problem in problems):
            raise ConfigError(f"tls: a certificate in {path} {next(filter(None, problems))}")


def _date_problems(pem: bytes) -> list[str | None]:
    try:
        certificates = x509.load_pem_x509_certificates(pem)
    except (ValueError, x509.InvalidVersion):
        return []  # OpenSSL has accepted the file, and this parser is stricter.
    return [_date_problem(each, datetime.now(UTC)) for each in certificates]


def _date_problem(certificate: x509.Certificate, now: datetime) -> str | None:
    first, last = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if now > last:
        return f"expired on {last:%Y-%m-%d at %H:%M} UTC; renew it"
    if now < first:
        return f"is not valid before {first:%Y-%m-%d %H:%M} UTC; check this machine's clock"
    return None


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
