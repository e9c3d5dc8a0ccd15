"""Starts the server, loads its models, and stops it."""

import asyncio
import gc
import logging
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from gradserve_server.engines import conversion
from gradserve_server.errors import LoadError
from gradserve_server.models.model import Model, open_model
from gradserve_server.rpc import service
from gradserve_server.scheduling.registry import Registry
from gradserve_server.settings import Settings

_GRACE_SECONDS = 25  # Under Kubernetes' default of 30.
_SERVING, _NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING

log = logging.getLogger(__name__)


async def serve(
    settings: Settings, folder: Path, address: str, metrics_address: str, on_ready: Callable[[str, str], None]
) -> None:
    """Runs until SIGINT or SIGTERM. `on_ready` gets both addresses, with their ports filled in."""
    registry = Registry(settings.models)
    explain = service.Service(registry)
    checks = health.aio.HealthServicer()
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", settings.limits.message_bytes),
            ("grpc.so_reuseport", 0),  # Or a second server would silently take half of the first one's calls.
        ]
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.NAME, explain.handlers())])
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([service.NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    address, metrics_address = _listen(server, address), _serve_metrics(metrics_address)
    for name in ("", service.NAME, *settings.models):
        await checks.set(name, _NOT_SERVING)
    await server.start()

    async def load_and_serve() -> None:
        for name in settings.models:
            registry.add(await _load(name, settings, folder))
            await checks.set(name, _SERVING)
        conversion.stop()
        gc.freeze()  # A full collection of TensorFlow's objects would stall requests for a tenth of a second.
        for name in ("", service.NAME):
            await checks.set(name, _SERVING)
        on_ready(address, metrics_address)
        await asyncio.Event().wait()

    running = asyncio.create_task(load_and_serve())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    try:
        await running
    except asyncio.CancelledError:
        log.info("Stopping.")
    finally:
        await checks.enter_graceful_shutdown()
        explain.drain_streams()
        await server.stop(_GRACE_SECONDS)
        conversion.stop()


async def _load(name: str, settings: Settings, folder: Path) -> Model:
    """Loads on a daemon thread, so that a signal need not wait for a conversion."""
    loaded: Future[Model] = Future()

    def load() -> None:
        loaded.set_running_or_notify_cancel()
        try:
            loaded.set_result(
                open_model(name, settings.models[name].source, settings.models[name], settings.limits, folder)
            )
        except Exception as error:
            loaded.set_exception(error)

    log.info("Loading model %r.", name)
    threading.Thread(target=load, daemon=True).start()
    model = await asyncio.wrap_future(loaded)
    info = model.info
    log.info("Model %r is ready: layer %r, %s on %s.", name, info.default_layer, info.engine, info.device)
    return model


def _listen(server: grpc.aio.Server, address: str) -> str:
    host, _ = _split(address)
    try:
        return f"{host}:{server.add_insecure_port(address)}"
    except RuntimeError:
        raise LoadError(
            f"Cannot listen on {address}: it is in use, or is not this machine's. Change --listen."
        ) from None


def _serve_metrics(address: str) -> str:
    host, port = _split(address)
    try:
        http_server, _ = prometheus_client.start_http_server(port, host.strip("[]"))
    except OSError as error:
        raise LoadError(f"Cannot serve metrics on {address}: {error.strerror}. Change --metrics-listen.") from None
    return f"{host}:{http_server.server_port}"


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise LoadError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:50051.")
    return host, int(port)
