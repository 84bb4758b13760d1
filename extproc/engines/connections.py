"""How the router reaches each endpoint: with or without TLS, and straight or through llm-d's sidecar."""

import ssl
from collections.abc import Sequence

from extproc.config.file import api_keys
from extproc.config.schema import Config, EndpointTlsConfig, Role
from extproc.config.tls import MAX_PEM_MIB
from extproc.engines.calls import EngineCalls, HttpClient
from extproc.errors import ConfigError
from scorer.prompts.tokenizer.files import checked_file


class Connections:
    def __init__(self, config: Config) -> None:
        tls, has_sidecars = config.endpoint_tls, config.disaggregation == "sidecar"
        self._plain = self._secure = HttpClient()
        if tls:
            self._secure = HttpClient(client_context(tls), tls.server_name)
        self._to_decoders = EngineCalls(self._secure, has_sidecars)
        # llm-d puts its sidecar, and so its TLS, in front of decoders only.
        is_secure = not has_sidecars if tls is None or tls.prefill is None else tls.prefill
        self._to_prefillers = EngineCalls(self._secure if is_secure else self._plain)
        self.set_keys(api_keys(config))

    def set_keys(self, keys: Sequence[str]) -> None:
        for calls in (self._to_decoders, self._to_prefillers):
            calls.set_keys(keys)

    def calls_for(self, role: Role) -> EngineCalls:
        return self._to_prefillers if role == "prefill" else self._to_decoders

    async def close(self) -> None:
        await self._plain.close()
        await self._secure.close()


def client_context(tls: EndpointTlsConfig) -> ssl.SSLContext:
    """It checks what the shipped Envoy checks: the chain, and the name only if one is given."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = bool(tls.ca and tls.server_name)
    if tls.ca is None:
        context.verify_mode = ssl.CERT_NONE
        return context
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(checked_file(tls.ca, MAX_PEM_MIB))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a path"
        raise ConfigError(f"endpoint_tls.ca: cannot use {tls.ca!r} ({cause}); give a PEM file") from None
    return context
