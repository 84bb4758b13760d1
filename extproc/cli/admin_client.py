"""Asks a running router's admin port, for `explain`, `status`, `misses` and `doctor`."""

import http.client
import json
import os
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from extproc import addresses
from extproc.errors import ConfigError
from extproc.logs import printable

if TYPE_CHECKING:
    from extproc.config.schema import Config

_PATH_BY_FIELD = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/responses",
    "token_ids": "/inference/v1/generate",
}


@dataclass(frozen=True)
class AdminClient:
    address: str
    token: str | None = field(repr=False)
    seconds: float = 60

    @classmethod
    def find(cls, config_path: Path | None, address: str | None) -> Self:
        if config_path is None:
            return cls(address or "127.0.0.1:9091", os.environ.get("PREFIXROUTE_ADMIN_TOKEN"))
        from extproc.config.file import load_config

        return cls.of(load_config(config_path), address)

    @classmethod
    def of(cls, config: "Config", address: str | None) -> Self:
        token = config.admin_token.get_secret_value() if config.admin_token else None
        return cls(address or addresses.reachable(config.admin), token)

    def status(self) -> Any:
        return self._ask("/status")

    def misses(self) -> Any:
        return self._ask("/misses")

    def explain(self, file: Path, api_path: str | None) -> Any:
        text, guessed_path = _read_request(file)
        return self.explain_body(text, api_path or guessed_path)

    def explain_body(self, body: str, api_path: str) -> Any:
        return self._ask(f"/explain/{api_path.lstrip('/')}", body)

    def compare(self, first: Path, second: Path, api_path: str | None) -> Any:
        (one, guessed_path), (other, _) = _read_request(first), _read_request(second)
        return self._ask(f"/compare/{(api_path or guessed_path).lstrip('/')}", f"[{one},{other}]")

    def _ask(self, path: str, body: str | None = None) -> Any:
        headers = {"authorization": f"Bearer {self.token.strip()}"} if self.token else {}
        request = urllib.request.Request(
            f"http://{self.address}{path}", body.encode() if body else None, headers
        )
        # Prompts and the token must not pass through a proxy that the environment names.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=self.seconds) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            try:
                found = json.load(error)["error"]
                problem = f"{found['message']} ({found['reason']})"
            except (ValueError, LookupError, TypeError):
                problem = (
                    f"{self.address} answered {error.code} for {path}; "
                    "check that it is the admin port, and that the router is not older than this command"
                )
            raise ConfigError(printable(problem)) from None
        except (http.client.HTTPException, ValueError):
            raise ConfigError(
                f"{self.address} does not answer as a router's admin port; give --admin or --config"
            ) from None
        except OSError as error:
            raise ConfigError(
                f"no router answers at {self.address} ({getattr(error, 'reason', error)}); "
                "start `prefixroute serve`, or give --admin or --config"
            ) from None


def _read_request(file: Path) -> tuple[str, str]:
    """Returns the body, with its keys in their order, and the path of the API that it looks like."""
    try:
        body = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not JSON ({error}); give the body that a client would send") from None
    if not isinstance(body, dict):
        raise ConfigError(f"{file} is not a JSON object; give the body that a client would send")
    text = json.dumps(body)
    if "system" in body and "messages" in body:
        return text, "/v1/messages"
    return text, next((path for key, path in _PATH_BY_FIELD.items() if key in body), "/v1/chat/completions")
