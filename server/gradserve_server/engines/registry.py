"""Every engine, in the order in which they are tried."""

from gradserve_server.description import Build
from gradserve_server.engines import cache
from gradserve_server.engines.base import Engine
from gradserve_server.engines.litert import LiteRt
from gradserve_server.engines.worker import WorkerEngine

# TensorFlow's engines must win clearly, since they cost a process. XLA must beat the plain graph
# clearly too, since what it compiles is never freed.
PLAIN_GRAPH = WorkerEngine("graph", "gradserve_server.engines.reference:build", handicap=1.5)
ENGINES: dict[str, Engine] = {
    engine.name: engine
    for engine in (
        LiteRt(),
        PLAIN_GRAPH,
        WorkerEngine(
            "xla", "gradserve_server.engines.xla:build", handicap=2.25, is_slow_to_build=True
        ),
    )
}


def entries_of(build: Build) -> list[str]:
    """The cache entries that a build needs."""
    engine = ENGINES[build.engine]
    return [entry for recipe in build.recipes.values() for entry in engine.entries(recipe)]


def is_cached(build: Build) -> bool:
    return all(cache.find(entry) for entry in entries_of(build))
