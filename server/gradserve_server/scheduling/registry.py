"""The models in service, by name."""

from collections.abc import Iterable

from gradserve import InvalidArgument, NotFound, Unavailable
from gradserve_server import metrics
from gradserve_server.errors import quote, suggest
from gradserve_server.models.model import Model
from gradserve_server.scheduling.batcher import Batcher


class Registry:
    def __init__(self, names: Iterable[str]) -> None:
        self._batchers: dict[str, Batcher | None] = dict.fromkeys(sorted(names))

    def add(self, model: Model) -> None:
        self._batchers[model.name] = Batcher(model)
        metrics.MODEL_INFO.labels(model.name, model.version, model.info.engine, model.device).set(1)
        metrics.BLANK_MAPS.labels(model.name)

    @property
    def ready(self) -> list[Model]:
        return [batcher.model for batcher in self._batchers.values() if batcher]

    def known_name(self, name: str) -> str:
        """Returns the server's own copy of a name, which is safe to use as a metric's label."""
        if not name:
            if len(self._batchers) > 1:
                raise InvalidArgument(f"The request names no model. {suggest(name, self._batchers)}")
            return next(iter(self._batchers))
        if name not in self._batchers:
            raise NotFound(f"There is no model {quote(name)}. {suggest(name, self._batchers)}")
        return name

    def find(self, name: str, version: int) -> Batcher:
        """`name` comes from `known_name`."""
        if (batcher := self._batchers[name]) is None:
            raise Unavailable(f"Model {name!r} is still loading. Try again shortly.")
        if version not in (0, batcher.model.version):
            raise NotFound(f"Model {name!r} has no version {version}. It serves version {batcher.model.version}.")
        return batcher
