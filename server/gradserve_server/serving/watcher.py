"""Keeps the registry in step with a model repository."""

import asyncio
import logging
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from gradserve_server import memory, metrics
from gradserve_server.compiler.compile import open_model
from gradserve_server.compiler.lowering import conversion
from gradserve_server.errors import LoadError
from gradserve_server.request.model import Model
from gradserve_server.serving import repository
from gradserve_server.serving.loading import in_background, load
from gradserve_server.serving.registry import Registry
from gradserve_server.serving.repository import Stamp, Versions
from gradserve_server.settings import Limits

POLL_SECONDS = 1

log = logging.getLogger(__name__)


@dataclass
class _Served:
    loaded: dict[int, tuple[Stamp, Model]] = field(default_factory=dict)
    failed: dict[int, Stamp] = field(default_factory=dict)


class Watcher:
    """A change counts only once two scans in a row agree, so that a copy in progress is left to finish."""

    def __init__(
        self, root: Path, registry: Registry, limits: Limits, reserved: Collection[str]
    ) -> None:
        self._root, self._registry, self._limits = root, registry, limits
        self._models: dict[str, _Served] = {}
        self._unloaded: list[weakref.ref[Model]] = []
        self._polls_with_unloaded = 0
        self._problems: list[str] = []
        try:
            self._last_scan = repository.scan(root)
        except OSError as error:
            raise LoadError(
                f"Cannot read the repository {str(root)!r}: {error.strerror}."
            ) from None
        if clash := sorted(self._last_scan.keys() & set(reserved)):
            raise LoadError(
                f"Model {clash[0]!r} is both in the repository and named outside it. Rename one."
            )
        self._reserved = set(reserved)

    async def expect_models(self) -> None:
        for name, found in self._last_scan.items():
            if found and name not in self._reserved:
                self._models.setdefault(name, _Served())
                await self._registry.expect(name)

    async def poll(self) -> None:
        await asyncio.sleep(POLL_SECONDS)
        try:
            before, now = self._last_scan, await in_background(lambda: repository.scan(self._root))
        except OSError as error:
            self._complain([f"Cannot read the repository, so nothing changes: {error}"])
            return
        self._last_scan = now
        self._complain(
            [problem for name, found in now.items() if (problem := self._problem(name, found))]
        )
        await self.expect_models()
        for name, versions in list(self._models.items()):
            found, earlier = now.get(name), before.get(name)
            if isinstance(found, OSError):
                metrics.MODEL_LOAD_FAILING.labels(name).set(1)
            elif found is not None:
                await self._update(
                    name, versions, found, earlier if isinstance(earlier, dict) else {}
                )
            elif earlier is None:
                await self._unload(name, versions, list(versions.loaded))
                await self._registry.forget(name)
                metrics.MODEL_LOAD_FAILING.labels(name).set(0)
                del self._models[name]
        await in_background(self._tidy)

    def _problem(self, name: str, found: Versions | OSError) -> str | None:
        if name in self._reserved:
            return f"Model {name!r} in the repository is ignored: that name is taken."
        if isinstance(found, OSError):
            return f"Cannot read model {name!r}, so it does not change: {found}"
        return (
            None
            if found
            else f"The repository's folder {name!r} has no version. Put its model in {name}/1/."
        )

    def _complain(self, problems: list[str]) -> None:
        """Logs each problem once, and not at every poll."""
        for problem in problems:
            if problem not in self._problems:
                log.error("%s", problem)
        self._problems = problems

    async def _update(self, name: str, versions: _Served, now: Versions, before: Versions) -> None:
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
        versions.failed = {
            version: stamp for version, stamp in versions.failed.items() if version in now
        }
        if kept:
            settled = [
                version for version in versions.loaded if version in now or version not in before
            ]
            await self._unload(
                name, versions, [version for version in settled if version not in kept]
            )

    async def _load(
        self, name: str, versions: _Served, version: int, folder: Path, stamp: Stamp
    ) -> None:
        def open_it() -> Model:
            settings = repository.read_settings(folder)
            model = open_model(name, settings.source, settings, self._limits, folder)
            if repository.versions_in(folder.parent).get(version) != (folder, stamp):
                raise LoadError(f"The files of model {name!r} changed while it loaded.")
            return model

        try:
            with memory.weights_apart():
                model = await load(name, version, open_it)
        except LoadError as error:
            versions.failed[version] = stamp
            message = "Version %d of model %r is not in service, and will be tried again when it changes. %s"
            log.error(message, version, name, str(error), extra={"model": name, "version": version})
            return
        if version in versions.loaded:
            self._retire(versions.loaded[version][1])
        versions.loaded[version] = (stamp, model)
        await self._registry.add(model)

    async def _unload(self, name: str, versions: _Served, unwanted: list[int]) -> None:
        for version in unwanted:
            log.info(
                "Unloading model %r, version %d.",
                name,
                version,
                extra={"model": name, "version": version},
            )
            self._retire(versions.loaded.pop(version)[1])
            await self._registry.remove(name, version)

    def _retire(self, model: Model) -> None:
        self._unloaded.append(weakref.ref(model))
        self._polls_with_unloaded = 0

    def _tidy(self) -> None:
        """An unloaded model's memory goes back once its last request has ended, which a stalled stream can delay."""
        conversion.stop()
        self._polls_with_unloaded = polls = self._polls_with_unloaded + 1
        if self._unloaded and (polls <= 5 or polls % 60 == 0):
            memory.release_freed()
            self._unloaded = [model for model in self._unloaded if model() is not None]
