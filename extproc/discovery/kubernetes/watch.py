"""Follows the pods of a Service or of an InferencePool, and the model rewrites of that pool."""

import asyncio
import ssl
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from extproc.config.schema import KubernetesConfig, Rewrites
from extproc.discovery.endpoint_set import Pod
from extproc.discovery.kubernetes.api import ApiError, Mirror, Query, load_credentials, try_once
from extproc.discovery.kubernetes.objects import (
    POOL_GROUP,
    EndpointSlice,
    InferenceModelRewrite,
    InferencePool,
    PodObject,
    pods_of_pool,
    pods_of_slices,
    rewrites_of_pool,
    with_roles,
)
from extproc.errors import ConfigError
from extproc.logs import fields, log

# A rollout changes many pods at once. This pause gathers its changes into one list.
_BETWEEN_LISTS_SECONDS = 0.05
# llm-d's group, and the one that the resource had before.
_REWRITE_APIS = ("apis/llm-d.ai/v1alpha2", "apis/inference.networking.x-k8s.io/v1alpha2")


async def open_watch(
    settings: KubernetesConfig,
    publish: Callable[[list[Pod]], None],
    count_error: Callable[[], None],
    needs_roles: bool = False,
    publish_rewrites: Callable[[Rewrites], None] = lambda _: None,
) -> Coroutine[Any, Any, None]:
    """The result runs until it is cancelled, and publishes the whole list after each change.

    The roles of a Service's pods take a watch on the namespace's pods, so they are read only if needed.
    """
    _, own_namespace = await load_credentials()
    watch = _Watch(settings, settings.namespace or own_namespace, publish, count_error)
    if settings.service:
        await _check_access(watch.slices(), *([watch.pods("")] if needs_roles else []))
        return watch.follow_service(needs_roles)
    await _check_access(watch.pool(), watch.pods(""))
    return watch.follow_pool(publish_rewrites)


async def _check_access(*queries: Query[Any]) -> None:
    """Stops start-up on an error that will not go away by itself, but not because the API server is down."""
    for query in queries:
        try:
            await try_once(query)
        except ApiError as error:
            fixes = {
                400: "check the name in discovery.kubernetes",
                401: "renew the credentials",
                403: f"let this account list and watch {query.plural} in namespace {query.namespace}",
                404: f"install the CRD of {query.plural} ({query.api.removeprefix('apis/')})",
            }
            if error.status not in fixes:
                return
            raise ConfigError(
                f"discovery.kubernetes: the API server answered {error}; {fixes[error.status]}"
            ) from None
        except (ssl.SSLCertVerificationError, aiohttp.InvalidURL) as error:
            raise ConfigError(
                f"discovery.kubernetes: {error}; check the API server's address and CA in the credentials"
            ) from None
        except (aiohttp.ClientError, OSError, msgspec.MsgspecError):
            return


@dataclass
class _Watch:
    _settings: KubernetesConfig
    _namespace: str
    _publish: Callable[[list[Pod]], None]
    _count_error: Callable[[], None]
    _changed: asyncio.Event = field(default_factory=asyncio.Event)
    _published: list[Pod] | None = None
    _problem: str | None = None

    def slices(self) -> Query[EndpointSlice]:
        selectors = {"labelSelector": f"kubernetes.io/service-name={self._settings.service}"}
        return Query("apis/discovery.k8s.io/v1", self._namespace, "endpointslices", EndpointSlice, selectors)

    def pool(self) -> Query[InferencePool]:
        # Selecting by name lets a Role grant this one pool.
        selectors = {"fieldSelector": f"metadata.name={self._settings.inference_pool}"}
        return Query(f"apis/{POOL_GROUP}/v1", self._namespace, "inferencepools", InferencePool, selectors)

    def pods(self, selector: str) -> Query[PodObject]:
        return Query("api/v1", self._namespace, "pods", PodObject, {"labelSelector": selector})

    async def follow_service(self, needs_roles: bool) -> None:
        slices = Mirror(self.slices(), self._changed.set, self._count_error)
        labelled = Mirror(self.pods(""), self._changed.set, self._count_error)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(slices.run())
            if needs_roles:
                tasks.create_task(labelled.run())
            while True:
                await self._next_change()
                if slices.objects is None or (needs_roles and labelled.objects is None):
                    continue
                pods, problem = pods_of_slices(slices.objects.values(), self._settings.port)
                if labelled.objects is not None:
                    pods = with_roles(pods, labelled.objects.values())
                self._tell(pods, problem)

    def rewrites(self, api: str) -> Query[InferenceModelRewrite]:
        return Query(
            api, self._namespace, "inferencemodelrewrites", InferenceModelRewrite, {}, is_optional=True
        )

    async def follow_pool(self, publish_rewrites: Callable[[Rewrites], None]) -> None:
        pools = Mirror(self.pool(), self._changed.set, self._count_error)
        rewrites = [Mirror(self.rewrites(api), self._changed.set, self._count_error) for api in _REWRITE_APIS]
        selector = ""
        pods: Mirror[PodObject] | None = None
        following: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(pools.run())
            for mirror in rewrites:
                tasks.create_task(mirror.run())
            while True:
                await self._next_change()
                # Were we to turn ready before these are known, requests for their names would fail.
                if any(each.objects is None for each in rewrites):
                    continue
                found = (rewrites[0].objects or rewrites[1].objects or {}).values()
                publish_rewrites(rewrites_of_pool(self._settings.inference_pool or "", found))
                pool = next(iter((pools.objects or {}).values()), None)
                if (wanted := pool.label_selector if pool else "") != selector:
                    if following:
                        following.cancel()
                    selector = wanted
                    pods = Mirror(self.pods(selector), self._changed.set, self._count_error)
                    following = tasks.create_task(pods.run()) if selector else None
                if not (pool and pods and selector):
                    # The picker protocol has us stay unready until the pool has been seen.
                    self._tell(
                        None if self._published is None else [],
                        "the InferencePool is missing or has no selector; check its name and namespace",
                    )
                elif pods.objects is not None:
                    self._tell(pods_of_pool(pool, pods.objects.values()), None)

    async def _next_change(self) -> None:
        await asyncio.sleep(_BETWEEN_LISTS_SECONDS)
        await self._changed.wait()
        self._changed.clear()

    def _tell(self, pods: list[Pod] | None, problem: str | None) -> None:
        if problem and problem != self._problem:
            name = self._settings.service or self._settings.inference_pool
            log.warning(problem, extra=fields(namespace=self._namespace, name=name))
        self._problem = problem
        if pods is not None and pods != self._published:
            self._published = pods
            self._publish(pods)
