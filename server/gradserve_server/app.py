"""Starts the server, loads its models, and stops it."""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from gradserve_server import memory
from gradserve_server.compiler.compile import open_model
from gradserve_server.compiler.lowering import conversion
from gradserve_server.serving.loading import load
from gradserve_server.serving.registry import Registry
from gradserve_server.serving.watcher import Watcher
from gradserve_server.settings import Limits, Settings
from gradserve_server.transport import probes
from gradserve_server.transport.auth import Access
from gradserve_server.transport.grpc import service

# Stopping cancels calls that gRPC has not yet handed over, so clients first get time to see the health change.
_LINGER_SECONDS = 1
_FLUSH_SECONDS = 3
_STALLED_SECONDS = 20
# A request takes the GIL back a dozen times. At Python's default of 5 ms, a loading model would show in each.
_SWITCH_SECONDS = 0.0005

log = logging.getLogger(__name__)


class Server:
    """`folder` is where the relative paths in `settings` start from."""

    def __init__(
        self, settings: Settings, folder: Path, repository: Path | None, access: Access
    ) -> None:
        self._settings, self._folder, self._access = settings, folder, access
        self._loop = asyncio.get_running_loop()
        self._health = health.aio.HealthServicer()
        self._registry = Registry(self._set_health)
        self._service = service.Service(self._registry, settings.limits)
        self._watcher = (
            Watcher(repository, self._registry, settings.limits, settings.models)
            if repository
            else None
        )
        self._ready = False

        self._grpc = grpc.aio.server(
            interceptors=access.interceptors(), options=_options(settings.limits)
        )
        self._grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.NAME, self._service.handlers())]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection(
            [service.NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )

    async def run(self, metrics_address: str, on_ready: Callable[[str, str], None]) -> None:
        """Runs until SIGINT or SIGTERM. `on_ready` gets both addresses, with their ports filled in."""
        sys.setswitchinterval(_SWITCH_SECONDS)
        memory.reuse_large_buffers()
        gc.freeze()  # Walking the libraries' objects would stall requests. Models come later, to stay freeable.
        address = self._access.listen(self._grpc)
        metrics_address = probes.start(
            metrics_address, {"/livez": self._is_live, "/readyz": lambda: self._ready}
        )
        await self._set_ready(False)
        for name in self._settings.models:
            await self._registry.expect(name)
        if self._watcher:
            await self._watcher.expect_models()
        await self._grpc.start()

        serving = asyncio.create_task(
            self._serve(functools.cache(lambda: on_ready(address, metrics_address)))
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(number, serving.cancel)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await serving
        finally:
            await self._stop()

    async def _serve(self, announce: Callable[[], None]) -> None:
        for name, own in self._settings.models.items():
            open_it = functools.partial(
                open_model, name, own.source, own, self._settings.limits, self._folder
            )
            await self._registry.add(await load(name, 1, open_it))
        conversion.stop()
        if self._watcher:
            await self._watcher.poll()
        if not self._registry.ready:
            log.warning("The repository has no model that loads. Waiting for one at NAME/VERSION/.")
        while True:
            await self._set_ready(bool(self._registry.ready))
            if self._ready:
                announce()
            await (self._watcher.poll() if self._watcher else asyncio.Event().wait())

    async def _stop(self) -> None:
        self._ready, self._registry.draining = False, True
        log.info("Stopping.")
        lingering = asyncio.create_task(asyncio.sleep(_LINGER_SECONDS))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.limits.drain_seconds):
                await asyncio.gather(self._health.enter_graceful_shutdown(), self._service.drain())
        await lingering
        await self._grpc.stop(_FLUSH_SECONDS)
        conversion.stop()

    async def _set_ready(self, ready: bool) -> None:
        self._ready = ready
        for name in ("", service.NAME):
            await self._set_health(name, ready)

    async def _set_health(self, name: str, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    def _is_live(self) -> bool:
        """Called on another thread: the server lives if its event loop still turns."""
        self._loop.call_soon_threadsafe((turned := threading.Event()).set)
        return turned.wait(_STALLED_SECONDS)


def _options(limits: Limits) -> list[tuple[str, int]]:
    return [
        # Above our own limit, which names itself and does not end a stream.
        ("grpc.max_receive_message_length", min(2 * limits.message_bytes, 2**31 - 1)),
        # Clients then look the name up again and find new replicas. Calls in flight are left to finish.
        ("grpc.max_connection_age_ms", limits.connection_age_seconds * 1000),
        # Or a second server would silently take half of the first one's calls.
        ("grpc.so_reuseport", 0),
    ]
