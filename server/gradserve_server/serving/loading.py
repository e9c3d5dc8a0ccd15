"""Loads a model beside live traffic: from the cache if it can, and else through a compiler."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from gradserve_server import metrics
from gradserve_server.description import Description
from gradserve_server.engines import cache
from gradserve_server.errors import LoadError, cause
from gradserve_server.processes.residents import ChildDied, Host, Resident
from gradserve_server.request.model import Model
from gradserve_server.serving import warm_start
from gradserve_server.serving.checks import check_description, check_settings, loading
from gradserve_server.serving.workers import COMPILER_MODULE, LOAD_SECONDS, WORKER_MODULE, Workers
from gradserve_server.settings import Limits, ModelSettings

_WARMING_TRIES = 2  # The worker is shared, so its death may be another model's doing.
_T = TypeVar("_T")

log = logging.getLogger(__name__)


class Load:
    """One attempt to load one version of a model."""

    def __init__(self, workers: Workers, limits: Limits, name: str, version: int) -> None:
        self._workers = workers
        self._limits = limits
        self._name = name
        self._version = version
        self._compiler = workers.new_compiler()

    async def run(self, work: Callable[["Load"], Model]) -> Model:
        """Counts and logs `work`, which calls `open`. Raises `LoadError`, whatever went wrong."""
        name = self._name
        fields = {"model": name, "version": self._version}
        log.info("Loading model %r, version %d.", name, self._version, extra=fields)
        try:
            # `wait_for` can swallow a cancellation, and so a SIGTERM.
            async with asyncio.timeout(LOAD_SECONDS):
                model = await in_background(lambda: work(self))
        except Exception as error:
            self._compiler.stop()
            metrics.MODEL_LOADS.labels(name, "failed").inc()
            if isinstance(error, LoadError):
                raise
            if isinstance(error, TimeoutError):
                message = f"Model {name!r} did not load within {LOAD_SECONDS} seconds."
                raise LoadError(message) from None
            log.exception("Loading model %r failed unexpectedly.", name, extra=fields)
            raise LoadError(f"Cannot load model {name!r}: {cause(error)}") from None
        metrics.MODEL_LOADS.labels(name, "ok").inc()
        info = model.info
        line = "Model %r is ready: layer %r, %s on %s."
        log.info(line, name, info.default_layer, info.engine, info.device, extra=fields)
        return model

    def open(self, settings: ModelSettings, folder: Path) -> Model:
        """Blocks until the model is warm. Relative paths start from `folder`."""
        with loading(self._name, settings.source):
            check_settings(settings)
            entry = warm_start.entry_for(settings, folder)
            description = warm_start.find(entry) if entry else None
            if description:
                log.info("Model %r was compiled before.", self._name)
                check_description(self._name, description, self._limits)
                return self._in_shared_worker(description, settings)

            arguments = (self._name, settings, folder, self._compiler.crash_log)
            process = self._compiler.resident(f"{COMPILER_MODULE}:CompilerProcess", *arguments)
            description = self._compile(process, settings)
            if description.graph_entry is None:
                traced = process.derive("become_worker", description.fingerprint)
                traced.make()
                return self._warmed(description, settings, traced, self._compiler, None)
            self._compiler.stop()
            if entry:
                warm_start.keep(entry, description, settings, folder)
            return self._in_shared_worker(description, settings)

    def _compile(self, process: Resident, settings: ModelSettings) -> Description:
        try:
            check_description(self._name, process.call("describe"), self._limits)
            return self._build_engines(process, settings)
        except ChildDied:
            traceback = self._compiler.crash_log.read_text(errors="replace")
            if traceback:
                log.error("The compiler of model %r crashed.\n%s", self._name, traceback)
                raise LoadError("It crashed its compiler. The log says where.") from None
            raise LoadError("Its compiler was killed, most likely for lack of memory.") from None

    def _build_engines(self, process: Resident, settings: ModelSettings) -> Description:
        """A model that crashes a converter may still run on TensorFlow's own engines."""
        try:
            return process.call("build_engines", False)
        except ChildDied:
            if settings.engine or not self._compiler.crash_log.read_bytes():
                raise
        log.warning("Model %r crashed its compiler. Trying TensorFlow's engines.", self._name)
        description: Description = process.call("build_engines", True)
        description.is_final = False
        return description

    def _in_shared_worker(self, description: Description, settings: ModelSettings) -> Model:
        assert description.graph_entry
        entry = cache.require(description.graph_entry)
        host = self._workers.shared
        traced = host.resident(f"{WORKER_MODULE}:load", entry.path, self._name, description.device)
        return self._warmed(description, settings, traced, host, entry)

    def _warmed(
        self,
        description: Description,
        settings: ModelSettings,
        traced: Resident,
        host: Host,
        graph_entry: cache.Entry | None,
    ) -> Model:
        model = Model(self._name, description, traced, settings, self._limits)
        model.version = self._version
        for _ in range(_WARMING_TRIES):
            with contextlib.suppress(ChildDied):
                model.warm()
                self._workers.add(model, host, graph_entry)
                return model
        raise LoadError("The TensorFlow worker dies whenever it is warmed.")


async def in_background(work: Callable[[], _T]) -> _T:
    """Runs `work` on a daemon thread, so that stopping the server never waits for it."""
    outcome: Future[_T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
