"""Keeps the registry in step with a model repository."""

import asyncio
import logging
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from gradserve_server import metrics, runtime
from gradserve_server.engines import conversion
from gradserve_server.errors import LoadError
from gradserve_server.models import repository
from gradserve_server.models.model import Model, open_model
from gradserve_server.models.repository import Stamp
from gradserve_server.scheduling.loader import in_background, load
from gradserve_server.scheduling.registry import Registry
from gradserve_server.settings import Limits

POLL_SECONDS = 1

log = logging.getLogger(__name__)


@dataclass
class _Versions:
    loaded: dict[int, tuple[Stamp, Model]] = field(default_factory=dict)
    failed: dict[int, Stamp] = field(default_factory=dict)


class Watcher:
    """A change counts only once two scans in a row agree, so that a copy in progress is left to finish."""

    def __init__(self, root: Path, registry: Registry, limits: Limits, reserved: Collection[str]) -> None:
        self._root, self._registry, self._limits = root, registry, limits
        self._models: dict[str, _Versions] = {}
        self._unloaded: list[weakref.ref[Model]] = []
        try:
            self._last_scan = repository.scan(root)
        except OSError as error:
            raise LoadError(f"Cannot read the repository {str(root)!r}: {error.strerror}.") from None
        if clash := sorted(self._last_scan.keys() & set(reserved)):
            raise LoadError(f"Model {clash[0]!r} is both in the repository and named outside it. Rename one.")
        self._reserved = set(reserved)

    async def expect_models(self) -> None:
        for name in self._last_scan.keys() - self._reserved:
            self._models.setdefault(name, _Versions())
            await self._registry.expect(name)

    async def poll(self) -> None:
        await asyncio.sleep(POLL_SECONDS)
        try:
            before, now = self._last_scan, await in_background(lambda: repository.scan(self._root))
        except OSError as error:
            log.error("Cannot read the repository, so nothing changes: %s", error)
            return
        self._last_scan = now
        for name in sorted(now.keys() & self._reserved - before.keys()):
            log.error("Model %r in the repository is ignored: that name is taken.", name)
        await self.expect_models()
        for name, versions in list(self._models.items()):
            if name in now:
                await self._update(name, versions, now[name], before.get(name, {}))
            elif name not in before:
                await self._unload(name, versions, list(versions.loaded))
                await self._registry.forget(name)
                metrics.MODEL_LOAD_FAILING.labels(name).set(0)
                del self._models[name]
        await in_background(self._tidy)

    async def _update(
        self, name: str, versions: _Versions, now: dict[int, tuple[Path, Stamp]], before: dict[int, tuple[Path, Stamp]]
    ) -> None:
        """Serves the newest versions that load. If none does, whatever is in service stays."""
        kept: list[int] = []
        failing = False
        for version, (folder, stamp) in sorted(now.items(), reverse=True):
            tried = (versions.failed.get(version), versions.loaded.get(version, (None,))[0])
            if stamp not in tried and before.get(version) == (folder, stamp):
                await self._load(name, versions, version, folder, stamp)
            failing |= versions.failed.get(version) == stamp
            kept += [version] if version in versions.loaded else []
            if kept and len(kept) >= versions.loaded[kept[0]][1].settings.versions_kept:
                break
        metrics.MODEL_LOAD_FAILING.labels(name).set(failing)
        versions.failed = {version: stamp for version, stamp in versions.failed.items() if version in now}
        if kept:
            settled = [version for version in versions.loaded if version in now or version not in before]
            await self._unload(name, versions, [version for version in settled if version not in kept])

    async def _load(self, name: str, versions: _Versions, version: int, folder: Path, stamp: Stamp) -> None:
        def open_it() -> Model:
            settings = repository.read_settings(folder)
            model = open_model(name, settings.source, settings, self._limits, folder)
            if repository.scan(self._root).get(name, {}).get(version) != (folder, stamp):
                raise LoadError(f"The files of model {name!r} changed while it loaded.")
            return model

        try:
            model = await load(name, version, open_it)
        except LoadError as error:
            versions.failed[version] = stamp
            message = "Version %d of model %r is not in service, and will be tried again when it changes. %s"
            log.error(message, version, name, str(error), extra={"model": name, "version": version})
            return
        if version in versions.loaded:
            self._unloaded.append(weakref.ref(versions.loaded[version][1]))
        versions.loaded[version] = (stamp, model)
        await self._registry.add(model)

    async def _unload(self, name: str, versions: _Versions, unwanted: list[int]) -> None:
        for version in unwanted:
            log.info("Unloading model %r, version %d.", name, version, extra={"model": name, "version": version})
            self._unloaded.append(weakref.ref(versions.loaded.pop(version)[1]))
            await self._registry.remove(name, version)

    def _tidy(self) -> None:
        """An unloaded model's memory goes back once its last request has ended."""
        conversion.stop()
        if self._unloaded:
            runtime.release_memory()
            self._unloaded = [model for model in self._unloaded if model() is not None]
