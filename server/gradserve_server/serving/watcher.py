"""Keeps the registry in step with a model repository."""

import asyncio
import logging
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gradserve_server import metrics
from gradserve_server.errors import LoadError
from gradserve_server.request.model import Model
from gradserve_server.serving import repository
from gradserve_server.serving.loading import Load, in_background
from gradserve_server.serving.registry import Registry
from gradserve_server.serving.repository import Stamp, Versions
from gradserve_server.serving.workers import Workers
from gradserve_server.settings import Limits

POLL_SECONDS = 1
# An unloaded model is looked for at each of the first polls, and then seldom, since a stalled
# stream can hold it for long.
_EAGER_POLLS = 5
_POLLS_BETWEEN_LOOKS = 60

log = logging.getLogger(__name__)


class _Loaded(NamedTuple):
    """A version in service, and the state of the files that it came from."""

    model: Model
    stamp: Stamp


@dataclass
class _Served:
    """What has become of one model's versions."""

    name: str
    loaded: dict[int, _Loaded] = field(default_factory=dict)
    failed: dict[int, Stamp] = field(default_factory=dict)

    def has_tried(self, version: int, stamp: Stamp) -> bool:
        is_loaded = version in self.loaded and self.loaded[version].stamp == stamp
        return is_loaded or self.failed.get(version) == stamp


class Watcher:
    """Polls a repository, and loads and unloads its versions.

    A change counts only once two scans in a row agree, so that a copy is left to finish.
    """

    def __init__(
        self,
        root: Path,
        registry: Registry,
        workers: Workers,
        limits: Limits,
        reserved: Collection[str],
    ) -> None:
        """`reserved` names the models that are served from elsewhere."""
        self._root = root
        self._registry = registry
        self._workers = workers
        self._limits = limits
        self._reserved = set(reserved)
        self._models: dict[str, _Served] = {}
        self._unloaded: list[weakref.ref[Model]] = []
        self._polls_since_unload = 0
        self._has_failed_load = False
        self._problems: list[str] = []
        try:
            self._last_scan = repository.scan(root)
        except OSError as error:
            message = f"Cannot read the repository {str(root)!r}: {error.strerror}."
            raise LoadError(message) from None
        clashes = sorted(self._last_scan.keys() & self._reserved)
        if clashes:
            raise LoadError(
                f"Model {clashes[0]!r} is both in the repository and named outside it. Rename one."
            )

    async def expect_models(self) -> None:
        for name, found in self._last_scan.items():
            if found and name not in self._reserved:
                self._models.setdefault(name, _Served(name))
                await self._registry.expect(name)

    async def poll(self) -> None:
        await asyncio.sleep(POLL_SECONDS)
        before = self._last_scan
        try:
            now = await in_background(lambda: repository.scan(self._root))
        except OSError as error:
            self._complain([f"Cannot read the repository, so nothing changes: {error}"])
            return
        self._last_scan = now
        problems = [self._problem(name, found) for name, found in now.items()]
        self._complain([problem for problem in problems if problem])
        await self.expect_models()
        for name, served in list(self._models.items()):
            found = now.get(name)
            earlier = before.get(name)
            if isinstance(found, OSError):
                metrics.MODEL_LOAD_FAILING.labels(name).set(1)
            elif found is not None:
                await self._update(served, found, earlier if isinstance(earlier, dict) else {})
            elif earlier is None:
                await self._forget(served)
        await in_background(self._release_unloaded)

    def _problem(self, name: str, found: Versions | OSError) -> str | None:
        if name in self._reserved:
            return f"Model {name!r} in the repository is ignored: that name is taken."
        if isinstance(found, OSError):
            return f"Cannot read model {name!r}, so it does not change: {found}"
        if not found:
            return f"The repository's folder {name!r} has no version. Put its model in {name}/1/."
        return None

    def _complain(self, problems: list[str]) -> None:
        """Logs each problem once, and not at every poll."""
        for problem in problems:
            if problem not in self._problems:
                log.error("%s", problem)
        self._problems = problems

    async def _update(self, served: _Served, now: Versions, before: Versions) -> None:
        """Serves the newest versions that load. If none does, whatever is in service stays."""
        kept: list[int] = []
        is_failing = False
        for version, (folder, stamp) in sorted(now.items(), reverse=True):
            is_settled = before.get(version) == (folder, stamp)
            if is_settled and not served.has_tried(version, stamp):
                await self._load(served, version, folder, stamp)
            is_failing |= served.failed.get(version) == stamp
            if version in served.loaded:
                kept.append(version)
                if len(kept) >= served.loaded[kept[0]].model.settings.versions_kept:
                    break
        metrics.MODEL_LOAD_FAILING.labels(served.name).set(is_failing)
        for version in served.failed.keys() - now.keys():
            del served.failed[version]
        if not kept:
            return
        for version in list(served.loaded):
            has_just_vanished = version in before and version not in now
            if version not in kept and not has_just_vanished:
                await self._unload(served, version)

    async def _load(self, served: _Served, version: int, folder: Path, stamp: Stamp) -> None:
        name = served.name

        def open_version(load: Load) -> Model:
            model = load.open(repository.read_settings(folder), folder)
            if repository.versions_in(folder.parent).get(version) != (folder, stamp):
                raise LoadError(f"The files of model {name!r} changed while it loaded.")
            return model

        try:
            model = await Load(self._workers, self._limits, name, version).run(open_version)
        except LoadError as error:
            served.failed[version] = stamp
            self._has_failed_load = True
            log.error(
                "Version %d of model %r is not in service, and will be tried again when it "
                "changes. %s",
                version,
                name,
                str(error),
                extra={"model": name, "version": version},
            )
            return
        if version in served.loaded:
            self._retire(served.loaded[version].model)
        served.loaded[version] = _Loaded(model, stamp)
        await self._registry.add(model)

    async def _forget(self, served: _Served) -> None:
        for version in list(served.loaded):
            await self._unload(served, version)
        await self._registry.forget(served.name)
        metrics.MODEL_LOAD_FAILING.labels(served.name).set(0)
        del self._models[served.name]

    async def _unload(self, served: _Served, version: int) -> None:
        fields = {"model": served.name, "version": version}
        log.info("Unloading model %r, version %d.", served.name, version, extra=fields)
        self._retire(served.loaded.pop(version).model)
        await self._registry.remove(served.name, version)

    def _retire(self, model: Model) -> None:
        self._unloaded.append(weakref.ref(model))
        self._polls_since_unload = 0

    def _release_unloaded(self) -> None:
        """Frees what a failed load left, and an unloaded model once its last request has ended."""
        self._polls_since_unload += 1
        polls = self._polls_since_unload
        is_time = polls <= _EAGER_POLLS or polls % _POLLS_BETWEEN_LOOKS == 0
        if self._has_failed_load or (self._unloaded and is_time):
            self._has_failed_load = False
            self._workers.release_unloaded()
            self._unloaded = [model for model in self._unloaded if model() is not None]
