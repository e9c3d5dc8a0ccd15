"""Loads a model beside live traffic."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gradserve_server import memory, metrics
from gradserve_server.errors import LoadError, cause
from gradserve_server.request.model import Model

_LOAD_SECONDS = 3600  # Past this it is taken to hang, and other models get their turn.
_T = TypeVar("_T")

log = logging.getLogger(__name__)


async def load(name: str, version: int, open_it: Callable[[], Model]) -> Model:
    """Raises LoadError, whatever went wrong."""
    fields = {"model": name, "version": version}
    log.info("Loading model %r, version %d.", name, version, extra=fields)
    try:
        async with asyncio.timeout(
            _LOAD_SECONDS
        ):  # `wait_for` can swallow a cancellation, and so a SIGTERM.
            model = await in_background(open_it)
    except Exception as error:
        metrics.MODEL_LOADS.labels(name, "failed").inc()
        if isinstance(error, LoadError):
            raise
        if isinstance(error, TimeoutError):
            raise LoadError(
                f"Model {name!r} did not load within {_LOAD_SECONDS} seconds."
            ) from None
        log.exception("Loading model %r failed unexpectedly.", name, extra=fields)
        raise LoadError(f"Cannot load model {name!r}: {cause(error)}") from None
    metrics.MODEL_LOADS.labels(name, "ok").inc()
    threading.Thread(target=memory.gather_huge_pages, daemon=True).start()
    model.version, info = version, model.info
    log.info(
        "Model %r is ready: layer %r, %s on %s.",
        name,
        info.default_layer,
        info.engine,
        info.device,
        extra=fields,
    )
    return model


async def in_background(work: Callable[[], _T]) -> _T:
    """On a daemon thread, so that stopping the server never waits for it."""
    outcome: Future[_T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            except SystemExit:
                outcome.set_exception(LoadError("The model's own code called exit."))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
