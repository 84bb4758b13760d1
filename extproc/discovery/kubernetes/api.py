"""Lists and watches one kind of object.

The client library finds the credentials and carries the requests. Its model classes are too slow for the
event loop, so answers are decoded here, and only the fields that we read.
"""

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from kubernetes_asyncio import config as kube_config
from kubernetes_asyncio.client import ApiClient, Configuration

from extproc.discovery.kubernetes.objects import Object
from extproc.errors import ConfigError
from extproc.logs import fields, log

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PAGE_SIZE = 100
_ANSWER_SECONDS = 10
# We ask the server to end each watch after this long, so one that lasts longer has gone silent.
_WATCH_SECONDS = 20
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0
_ABSENT_PAUSE_SECONDS = 30.0

_O = TypeVar("_O", bound=Object)


@dataclass(frozen=True)
class Query(Generic[_O]):
    api: str
    namespace: str
    plural: str
    kind: type[_O]
    selectors: Mapping[str, str]
    is_optional: bool = False
    """Whether the cluster may lack the resource, or keep it from us. It then counts as having no objects."""


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status} {message}")
        self.status = status


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class _PageMetadata(msgspec.Struct, rename={"version": "resourceVersion", "more": "continue"}):
    version: str
    more: str = ""


class _Page(msgspec.Struct):
    metadata: _PageMetadata
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


async def load_credentials() -> tuple[Configuration, str]:
    """Returns the credentials, and the namespace of the pod or of the kubeconfig's context."""
    credentials = Configuration()
    path = os.environ.get("KUBECONFIG")
    try:
        if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
            kube_config.load_incluster_config(credentials)
            return credentials, _POD_NAMESPACE.read_text().strip()
        paths = (path or "~/.kube/config").split(os.pathsep)
        if not any(Path(each).expanduser().is_file() for each in paths):
            raise FileNotFoundError(f"{os.pathsep.join(paths)} does not exist")
        loader = await kube_config.load_kube_config(
            os.pathsep.join(paths), client_configuration=credentials, persist_config=False
        )
        context: Any = loader.current_context
        return credentials, context["context"].get("namespace") or "default"
    # The library lets a broken file raise nearly anything. A YAML error would quote the file.
    except Exception as error:
        cause = error if isinstance(error, kube_config.ConfigException | OSError) else type(error).__name__
        raise ConfigError(
            f"discovery.kubernetes: found no usable credentials ({cause}); "
            "in a pod, mount its service account's token; elsewhere, set KUBECONFIG"
        ) from None


async def try_once(query: Query[Any]) -> None:
    """Raises what a list or a watch would."""
    async with await connect() as client:
        async with _get(client, query, _ANSWER_SECONDS, limit=1) as response:
            version = msgspec.json.decode(await response.read(), type=_Page).metadata.version
        async with _get(client, query, _ANSWER_SECONDS, watch="true", resourceVersion=version):
            pass


class Mirror(Generic[_O]):
    """The objects that a query selects. Through any failure it keeps what it last knew."""

    def __init__(self, query: Query[_O], changed: Callable[[], None], failed: Callable[[], None]) -> None:
        self.objects: dict[str, _O] | None = None
        """By name. None until the first list has arrived."""
        self._query = query
        self._decode = msgspec.json.Decoder(query.kind).decode
        self._changed = changed
        self._failed = failed
        self._is_failing = False

    async def run(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            listed_at = None
            try:
                async with await connect() as client:
                    version = await self._list(client)
                    listed_at = time.monotonic()
                    while True:
                        version = await self._watch(client, version)
                        await asyncio.sleep(_FIRST_PAUSE_SECONDS)
            # Whatever the cause, routing on an old list beats ending the process.
            except Exception as error:
                if self._query.is_optional and isinstance(error, ApiError) and self._is_absent(error):
                    await asyncio.sleep(_ABSENT_PAUSE_SECONDS)
                    continue
                self._failed()
                if not self._is_failing:
                    log.warning(
                        "the Kubernetes watch failed, so the last endpoints stay",
                        extra=fields(resource=self._query.plural, cause=str(error) or type(error).__name__),
                    )
                self._is_failing = True
            if listed_at and time.monotonic() - listed_at > _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _is_absent(self, error: ApiError) -> bool:
        """A permission that is lost later is a failure like any other, so the objects stay."""
        if error.status != 404 and (error.status != 403 or self.objects):
            return False
        if error.status == 403 and self.objects is None:
            log.warning(f"{self._query.plural} are not read: {error}; let this account list and watch them")
        self.objects = {}
        self._changed()
        return True

    async def _list(self, client: ApiClient) -> str:
        objects: dict[str, _O] = {}
        more: dict[str, str] = {}
        while True:
            async with _get(client, self._query, _ANSWER_SECONDS, limit=_PAGE_SIZE, **more) as response:
                page = msgspec.json.decode(await response.read(), type=_Page)
            for raw in page.items or ():
                item = self._decode(raw)
                objects[item.metadata.name] = item
                await asyncio.sleep(0)
            if not page.metadata.more:
                self.objects = objects
                self._changed()
                return page.metadata.version
            more = {"continue": page.metadata.more}

    async def _watch(self, client: ApiClient, version: str) -> str:
        assert self.objects is not None
        async with _get(
            client,
            self._query,
            _WATCH_SECONDS + _ANSWER_SECONDS,
            watch="true",
            resourceVersion=version,
            allowWatchBookmarks="true",
            timeoutSeconds=_WATCH_SECONDS,
        ) as response:
            if self._is_failing:
                self._is_failing = False
                log.info("the Kubernetes watch is back", extra=fields(resource=self._query.plural))
            async for line in response.content:
                event = msgspec.json.decode(line, type=_Event)
                if event.type == "ERROR":
                    status = msgspec.json.decode(event.object, type=_Status)
                    raise ApiError(status.code, status.message)
                if event.type == "BOOKMARK":
                    version = msgspec.json.decode(event.object, type=Object).metadata.resource_version
                    continue
                item = self._decode(event.object)
                version = item.metadata.resource_version
                if event.type == "DELETED":
                    self.objects.pop(item.metadata.name, None)
                else:
                    self.objects[item.metadata.name] = item
                self._changed()
                await asyncio.sleep(0)
        return version


async def connect() -> ApiClient:
    """It reads the credentials anew, as they may have been rotated."""
    # A credential plugin is another program, and may hang.
    async with asyncio.timeout(3 * _ANSWER_SECONDS):
        return ApiClient((await load_credentials())[0])


def _get(
    client: ApiClient, query: Query[Any], seconds: float, **parameters: object
) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
    path = f"/{query.api}/namespaces/{quote(query.namespace, safe='')}/{query.plural}"
    return request(client, "GET", path, {**query.selectors, **parameters}, seconds)


@asynccontextmanager
async def request(
    client: Any, method: str, path: str, query: Mapping[str, object], seconds: float, body: object = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """PATCH is a server-side apply, which creates the object or replaces our fields of it."""
    content_type = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
    response = await client.call_api(
        path,
        method,
        query_params=list(query.items()),
        header_params={"Accept": "application/json", "Content-Type": content_type},
        body=body,
        auth_settings=["BearerToken"],
        _preload_content=False,
        _request_timeout=aiohttp.ClientTimeout(total=seconds, connect=_ANSWER_SECONDS),
    )
    async with response:
        if not 200 <= response.status < 300:
            try:
                message = msgspec.json.decode(await response.read(), type=_Status).message
            except msgspec.MsgspecError:
                message = response.reason
            raise ApiError(response.status, message)
        yield response
