"""`prefixroute serve`: puts the parts together, turns ready, and drains on SIGTERM."""

import asyncio
import ctypes
import gc
import resource
import signal
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING

import uvloop

from extproc import reload
from extproc.admin.ports import admin_app, listen, metrics_app
from extproc.assembly import Assembly
from extproc.config.file import ConfigSource
from extproc.config.schema import Config
from extproc.discovery.endpoint_set import EndpointSet, EndpointSpec
from extproc.discovery.sources import open_sources
from extproc.fleet.fleet import Fleet, load_models
from extproc.logs import fields, log
from extproc.metrics import Metrics
from extproc.proxy.body_budget import BodyBudget
from extproc.proxy.bootstrap import NOTICE_SECONDS
from extproc.proxy.grpc_port import GrpcPort
from extproc.proxy.server.backlog import Backlog
from extproc.proxy.server.grpc_stream import OpenStreams
from extproc.proxy.server.processor import Processor
from extproc.proxy.server.transports import Handler
from extproc.proxy.xds import EndpointDiscovery
from scorer.prompts import Model
from scorer.queue import QueueLimits

if TYPE_CHECKING:
    from extproc.discovery.kubernetes.lease import Election


def serve(config: Config, source: ConfigSource) -> None:
    models = load_models(config)
    # Each endpoint takes about ten descriptors.
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # How long the event loop waits for the interpreter while a pool thread runs a template.
    sys.setswitchinterval(0.0002)
    tune_collector()
    _tune_malloc()
    uvloop.run(_run(config, source, models))


def tune_collector() -> None:
    """Keeps the garbage collector's pauses short. No later collection walks what has been loaded by now."""
    gc.collect()
    gc.freeze()
    # This is more objects than requests hold at a time, yet few enough to walk in about a millisecond.
    gc.set_threshold(2000, 2, 500)


def _tune_malloc() -> None:
    """Has large buffers go back to the system once they are freed.

    By itself glibc raises both limits to fit the largest buffer so far, and then keeps tens of MB a thread.
    """
    mmap_threshold, trim_threshold = -3, -1  # These are mallopt's names for them.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 1 << 20)
        mallopt(trim_threshold, 8 << 20)


async def _run(config: Config, source: ConfigSource, models: Mapping[str, Model]) -> None:
    await _Service(config, models).run(source)


class _Service:
    def __init__(self, config: Config, models: Mapping[str, Model]) -> None:
        self._config = config
        self._streams = OpenStreams()
        self._fleet = Fleet(config, models, self._streams.is_deciding)
        self._endpoint_set = EndpointSet(config, self._set_endpoints)
        self._xds = EndpointDiscovery(self._endpoint_set.complete)
        budget = BodyBudget(config.max_body_bytes)
        self._backlog = Backlog(config)
        self._metrics = Metrics(self._fleet, self._endpoint_set, self._streams, lambda: budget.used)
        self._parts = parts = Assembly(config, self._fleet, self._metrics, budget)
        handling = parts.watching if config.shadow else parts.steering
        self._processor = Processor(config, handling, self._metrics, self._streams, self._backlog)
        self._election: Election | None = None
        self._is_ready = False

    async def run(self, source: ConfigSource) -> None:
        config, fleet = self._config, self._fleet
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        # The file is followed anyway, and the default for this signal is to die.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

        async with AsyncExitStack() as stack:
            stack.push_async_callback(fleet.close)
            stack.push_async_callback(self._backlog.close)
            stack.callback(self._parts.close)
            stack.push_async_callback(self._parts.sessions.close)
            await self._endpoint_set.refresh()
            fleet.listen()
            apps = {
                "metrics": metrics_app(self._metrics, lambda: self._is_ready),
                "admin": admin_app(config, fleet, self._parts.reader, self._parts.scheduler),
            }
            for key, app in apps.items():
                stack.push_async_callback((await listen(app, key, getattr(config, key))).cleanup)
            handlers: list[Handler] = [self._processor, self._xds.handler(), self._backlog]
            port = GrpcPort(config, handlers, self._backlog.address)
            jobs = await open_sources(config, self._endpoint_set, fleet.set_cluster_rewrites)
            jobs += [fleet.keep_up(), fleet.follow_listed_models(), self._backlog.watch_for_stalls()]
            jobs.append(self._backlog.step_aside_when_swamped(partial(self._pause, port)))
            if config.lease:
                # It needs the kubernetes extra, which `open_sources` has checked for.
                from extproc.discovery.kubernetes.lease import open_election

                count_error = self._endpoint_set.count_kubernetes_error
                self._election = await open_election(config, port.set_standby, count_error)
                jobs.append(self._election.run())
            jobs.append(reload.follow(source, config, self._reload, fleet, self._metrics))
            await port.start()
            log.info(
                f"prefixroute {version('prefixroute')} listens",
                extra=fields(grpc=config.grpc, metrics=config.metrics, admin=config.admin),
            )

            # None of these ends by itself, so one that does has failed, and takes the process with it.
            tasks = [asyncio.create_task(job) for job in (*jobs, stopping.wait())]
            warming = asyncio.create_task(self._turn_ready(port))
            for task in (*tasks, warming):
                stack.callback(task.cancel)
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            warming.cancel()
            stopping.clear()
            if self._election:
                await self._election.hand_over()
            await self._drain(port, stopping)
            for task in ended:
                task.result()

    async def _pause(self, port: GrpcPort, is_paused: bool) -> None:
        # Envoy alone cannot rewrite a name, and a slow answer is better than a 404.
        is_paused &= not self._fleet.catalog.rewrites
        self._metrics.overload_pauses.inc(is_paused)
        await port.set_paused(is_paused)

    def _reload(self, config: Config) -> None:
        self._endpoint_set.set_listed(config.endpoints)
        self._fleet.set_switches(config)
        self._processor.handling = self._parts.watching if config.shadow else self._parts.steering
        self._parts.scheduler.set_limits(
            QueueLimits(longest_wait_s=0) if config.shadow else config.queue.limits()
        )

    def _set_endpoints(self, specs: list[EndpointSpec]) -> None:
        self._fleet.sync(specs)
        self._xds.set_members(self._fleet.members())

    async def _turn_ready(self, port: GrpcPort) -> None:
        await self._endpoint_set.complete.wait()
        await self._fleet.warm_up()
        self._xds.set_members(self._fleet.members())
        await port.set_ready(True)
        if self._election:
            self._election.join()
        # So that whoever waits for /readyz finds Envoy using us already.
        await asyncio.sleep(NOTICE_SECONDS)
        # An Envoy that started with no engines in its bootstrap answers 503 until it has our list.
        await self._xds.wait_until_accepted()
        self._is_ready = True
        log.info(
            "ready",
            extra=fields(endpoints=len(self._fleet.endpoints), blocks=self._fleet.router.index.blocks),
        )

    async def _drain(self, port: GrpcPort, second_signal: asyncio.Event) -> None:
        loop = asyncio.get_running_loop()
        streams, grace = self._streams, self._config.grace_seconds
        log.info("draining", extra=fields(open_streams=len(streams), grace_seconds=grace))
        until = loop.time() + grace
        self._is_ready = False
        self._parts.scheduler.stop_holding()
        if self._parts.trace:
            self._parts.trace.hand_over()
        await port.set_ready(False)
        self._xds.close()
        # Proxies need a moment to see that, and until then they send us new requests.
        await asyncio.sleep(min(2 * NOTICE_SECONDS, grace))
        # In full duplex a call to a prefiller outlasts its request's stream.
        while (streams or self._parts.prefill_calls) and loop.time() < until and not second_signal.is_set():
            await asyncio.sleep(0.05)
        stopped = asyncio.create_task(port.stop(1))
        await streams.close_all()
        await stopped
