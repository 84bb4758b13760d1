"""Asks a running router's admin port, for `explain` and `status`."""

import json
import os
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from extproc import addresses
from extproc.errors import ConfigError

_PATH_BY_FIELD = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/responses"}


@dataclass(frozen=True)
class AdminClient:
    address: str
    token: str | None

    @classmethod
    def find(cls, config_path: Path | None, address: str | None) -> Self:
        if config_path is None:
            return cls(address or "127.0.0.1:9091", os.environ.get("PREFIXROUTE_ADMIN_TOKEN"))
        from extproc.config.file import load_config

        config = load_config(config_path)
        token = config.admin_token.get_secret_value() if config.admin_token else None
        return cls(address or addresses.reachable(config.admin), token)

    def status(self) -> Any:
        return self._ask("/status")

    def explain(self, file: Path, api_path: str | None) -> Any:
        text, guessed_path = _read_request(file)
        return self._ask(f"/explain/{(api_path or guessed_path).lstrip('/')}", text)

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
            with opener.open(request, timeout=60) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            try:
                found = json.load(error)["error"]
                problem = f"{found['message']} ({found['reason']})"
            except (ValueError, LookupError, TypeError):
                problem = f"{self.address} answered {error.code}; check that it is the admin port"
            raise ConfigError(problem) from None
        except (OSError, ValueError) as error:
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
