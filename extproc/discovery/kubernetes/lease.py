"""Chooses the one replica that decides, by a Kubernetes Lease.

The API server settles every race, since it refuses a write that is based on an old version of the Lease. A
replica takes the Lease when it is free, or has not changed for a while by that replica's own clock.

Two deciders at once are harmless, as that is how replicas work without a Lease. So the Lease can be short,
and a replica that cannot reach the API server decides. The client library's election does neither, and it
cannot give a Lease up.
"""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import aiohttp
from kubernetes_asyncio.client import ApiClient

from extproc import addresses
from extproc.config.schema import Config, LeaseConfig
from extproc.discovery.kubernetes.api import ApiError, connect, load_credentials, request
from extproc.errors import ConfigError
from extproc.logs import fields, log

_ROUND_SECONDS = 0.5
_LEASE_SECONDS = 2
_SERVICE_REFRESH_SECONDS = 5
_POD_VARIABLES = ("POD_NAME", "POD_UID", "POD_IP")

Node = dict[str, Any]


async def open_election(
    config: Config, set_standby: Callable[[bool], Awaitable[None]], count_error: Callable[[], None]
) -> "Election":
    """Stops start-up for what waiting will not cure. An API server that is down is waited for."""
    assert config.lease
    if config.lease.service and (missing := [name for name in _POD_VARIABLES if not os.environ.get(name)]):
        raise ConfigError(f"lease.service: {', '.join(missing)} is not set; pass it in by the downward API")
    credentials, namespace = await load_credentials()
    objects = _Objects(config.lease, namespace, addresses.split(config.grpc)[1])
    try:
        async with ApiClient(credentials) as client:
            await objects.write_lease(client, await objects.read_lease(client), None, dryRun="All")
            await objects.point_service_here(client, dryRun="All")
    except ApiError as error:
        if error.status in (400, 403, 404, 422):
            raise ConfigError(
                f"lease: the API server answered {error}; check the names under `lease`, and give this "
                "account the rights that docs/scaling.md lists"
            ) from None
    except (aiohttp.ClientError, OSError):
        pass
    return Election(objects, set_standby, count_error)


@dataclass
class Election:
    """This replica's part in the election. `set_standby` is told each change of its role."""

    _objects: "_Objects"
    _set_standby: Callable[[bool], Awaitable[None]]
    _count_error: Callable[[], None]

    def __post_init__(self) -> None:
        self._settings = self._objects.settings
        self._identity = f"{os.environ.get('POD_NAME') or socket.gethostname()}_{secrets.token_hex(4)}"
        self._is_warm = asyncio.Event()
        self._is_leaving = False
        self._has_successor = asyncio.Event()
        self._role: str | None = None
        self._seen_version: str | None = None
        self._seen_at = self._answered_at = self._pointed_at = 0.0

    def join(self) -> None:
        """Call it once the index is warm. Until then this replica leaves the Lease to the others."""
        self._is_warm.set()

    async def hand_over(self) -> None:
        """Gives up the Lease, and returns when proxies have had time to move to the next holder."""
        self._is_leaving = True
        if self._role is None:
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_successor.wait(), _LEASE_SECONDS)
        await asyncio.sleep(self._settings.handover_seconds)

    async def run(self) -> None:
        """Runs until it is cancelled."""
        await self._is_warm.wait()
        self._answered_at = time.monotonic()
        is_failing = False
        while True:
            try:
                async with await connect() as client:
                    while True:
                        await self._round(client)
                        is_failing = False
                        await asyncio.sleep(_ROUND_SECONDS)
            # Whatever the cause, deciding without the Lease is better than ending the process.
            except Exception as error:
                self._count_error()
                if not is_failing:
                    cause = str(error) or type(error).__name__
                    log.warning("the Lease or its Service cannot be updated", extra=fields(cause=cause))
                is_failing = True
            # The holder may not have been able to renew either, so it gets a whole term again.
            self._seen_version = None
            if time.monotonic() - self._answered_at > _LEASE_SECONDS:
                await self._take_role("deciding without the Lease", is_standby=False)
            await asyncio.sleep(_ROUND_SECONDS)

    async def _round(self, client: ApiClient) -> None:
        lease = await self._objects.read_lease(client)
        holder = lease["spec"].get("holderIdentity")
        is_ours = holder == self._identity
        if self._is_leaving:
            if is_ours:
                await self._objects.write_lease(client, lease, None)
            elif holder:
                self._has_successor.set()
            return
        holds = False
        if self._has_expired(lease) or is_ours or not holder:
            holds = await self._objects.write_lease(client, lease, self._identity)
        self._answered_at = now = time.monotonic()
        await self._take_role("deciding" if holds else "standing by", is_standby=not holds)
        if not holds:
            self._pointed_at = 0.0
        # Writing it again repairs the Service if a former holder's late write has replaced ours.
        elif not is_ours or now - self._pointed_at > _SERVICE_REFRESH_SECONDS:
            await self._objects.point_service_here(client)
            self._pointed_at = now

    def _has_expired(self, lease: Node) -> bool:
        version = lease["metadata"].get("resourceVersion")
        if version != self._seen_version:
            self._seen_version, self._seen_at = version, time.monotonic()
        return time.monotonic() - self._seen_at >= _LEASE_SECONDS

    async def _take_role(self, role: str, is_standby: bool) -> None:
        if role != self._role:
            self._role = role
            await self._set_standby(is_standby)
            log.info(role, extra=fields(lease=self._settings.name, identity=self._identity))


class _Objects:
    """Reads and writes the Lease, and the EndpointSlice of the Service that leads to its holder.

    Each object is created under its own URL, not by a POST, so that a Role can grant that one name alone.
    """

    def __init__(self, settings: LeaseConfig, namespace: str, grpc_port: int) -> None:
        self.settings = settings
        self._namespace = namespace
        self._grpc_port = grpc_port
        self._lease_path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{settings.name}"

    async def read_lease(self, client: ApiClient) -> Node:
        try:
            return await _call(client, "GET", self._lease_path)
        except ApiError as error:
            if error.status != 404:
                raise
            return {"metadata": {"name": self.settings.name}, "spec": {}}

    async def write_lease(self, client: ApiClient, lease: Node, holder: str | None, **query: str) -> bool:
        """Returns False if another replica has written it since it was read."""
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": _LEASE_SECONDS, "renewTime": now}
        if holder != lease["spec"].get("holderIdentity"):
            spec["acquireTime"] = now
        try:
            await _call(client, "PUT", self._lease_path, lease | {"spec": lease["spec"] | spec}, **query)
        except ApiError as error:
            # A write that was meant to create the Lease is invalid once another replica has done so.
            if error.status == 409 or (error.status == 422 and "resourceVersion" in str(error)):
                return False
            raise
        return True

    async def point_service_here(self, client: ApiClient, **query: str) -> None:
        if not (name := self.settings.service):
            return
        service = await _call(client, "GET", f"/api/v1/namespaces/{self._namespace}/services/{name}")
        pod_name, pod_uid, ip = (os.environ[variable] for variable in _POD_VARIABLES)
        pod = {"kind": "Pod", "namespace": self._namespace, "name": pod_name, "uid": pod_uid}
        owner = {"apiVersion": "v1", "kind": "Service", "name": name, "uid": service["metadata"]["uid"]}
        labels = {"kubernetes.io/service-name": name, "endpointslice.kubernetes.io/managed-by": "prefixroute"}
        endpoint_slice = {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": name, "labels": labels, "ownerReferences": [owner]},
            "addressType": "IPv6" if ":" in ip else "IPv4",
            "ports": [{"name": service["spec"]["ports"][0].get("name", ""), "port": self._grpc_port}],
            "endpoints": [{"addresses": [ip], "conditions": {"ready": True}, "targetRef": pod}],
        }
        path = f"/apis/discovery.k8s.io/v1/namespaces/{self._namespace}/endpointslices/{name}"
        await _call(client, "PATCH", path, endpoint_slice, fieldManager="prefixroute", force="true", **query)


async def _call(client: ApiClient, method: str, path: str, body: Node | None = None, **query: str) -> Node:
    async with request(client, method, path, query, _LEASE_SECONDS, body) as response:
        answer: Node = await response.json()
        return answer
