"""Everything that is read off a traced graph before any output is looked at."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server.compiler.analysis.axes import follow_axes
from gradserve_server.compiler.analysis.axes.op import Walk
from gradserve_server.compiler.analysis.layers import Layers
from gradserve_server.compiler.analysis.layouts import Layout
from gradserve_server.compiler.analysis.legal_ids import LegalIds
from gradserve_server.compiler.analysis.lookups import (
    Lookup,
    find_lookups,
    layer_of,
    replacing_stray_ids,
)
from gradserve_server.compiler.analysis.shapes import Observation, observe
from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import Graph, producer
from gradserve_server.compiler.graph.ops import Node
from gradserve_server.compiler.graph.tracing import Traced
from gradserve_server.errors import LoadError

_SCALING_OPS = kinds.PASSIVE | {
    "Add",
    "AddV2",
    "BiasAdd",
    "ConcatV2",
    "FusedBatchNormV3",
    "Mul",
    "RealDiv",
    "Sub",
}


@dataclass(frozen=True)
class InputFacts:
    rescales_pixels: bool
    """Whether the model's first ops bring values of 0 to 255 into a network's usual range."""
    vocabulary: int | None
    """The number of rows of the embedding that all of its values index, if they do. They are checked on arrival."""
    holds_ids: bool
    """Whether any of its values become ids, directly or not."""


@dataclass(frozen=True)
class Analysis:
    traced: Traced
    seen: Observation
    walk: Walk
    layers: Layers
    facts: list[InputFacts]
    lookups: list[Lookup]
    guarded_lookups: list[Lookup]
    """Those whose ids are sliced or computed from the inputs, and so are checked as the model runs."""
    legal_ids: LegalIds

    @property
    def layouts(self) -> dict[str, Layout]:
        return self.walk.layouts

    @property
    def sample_shapes(self) -> list[tuple[int, ...]]:
        return [self.seen.shapes[tensor][1:] for tensor in self.traced.graph.inputs]

    def probe(self, count: int, shapes: Sequence[tuple[int, ...]] | None = None) -> list[Array]:
        """Seeded noise in the range that each input expects."""
        random = np.random.default_rng(0)
        arrays = []
        for spec, shape, facts in zip(
            self.traced.inputs.values(), shapes or self.sample_shapes, self.facts, strict=True
        ):
            if facts.vocabulary or facts.rescales_pixels or not spec.dtype.is_floating:
                noise = random.integers(
                    facts.vocabulary or (256 if facts.rescales_pixels else 2), size=(count, *shape)
                )
                arrays.append(noise.astype(spec.dtype.as_numpy_dtype))
            else:
                arrays.append(
                    random.standard_normal((count, *shape)).astype(spec.dtype.as_numpy_dtype)
                )
        return self.legal_ids.fill_in(arrays, random)


def analyse(traced: Traced, sample_shapes: Sequence[tuple[int, ...]] | None) -> Analysis:
    graph = traced.graph
    for node in graph.nodes.values():
        if "Random" in node.op or node.op in ("Multinomial", "TruncatedNormal"):
            layer = layer_of(traced, node.name)
            raise LoadError(
                f"Its layer {layer!r} draws random numbers even when not training, so no map would be repeatable. "
                "Call that layer without `training=True`."
            )
    lookups = find_lookups(traced)
    seen = observe(traced, sample_shapes, replacing_stray_ids(lookups))
    walk = follow_axes(graph, seen)
    facts = [
        InputFacts(
            rescales_pixels=_rescales_pixels(graph, seen, tensor),
            vocabulary=min(
                (lookup.rows for lookup in lookups if lookup.ids == tensor), default=None
            ),
            holds_ids=any(place in lookup.inputs and not lookup.is_learned for lookup in lookups),
        )
        for place, tensor in enumerate(graph.inputs)
    ]
    guarded = [lookup for lookup in lookups if lookup.ids not in graph.inputs]
    layers = Layers(traced, seen, walk.layouts)
    return Analysis(traced, seen, walk, layers, facts, lookups, guarded, LegalIds(traced, guarded))


def looks_like_pixel_scaling(black: Array, white: Array) -> bool:
    """Given what becomes of 0 and of 255: 1/255, 1/127.5 and 1/58 all shrink tenfold, and Caffe's mean is 100."""
    return bool(0 < np.abs(white - black).max() < 25.5 or np.median(black) < -50)


def _rescales_pixels(graph: Graph, seen: Observation, tensor: str) -> bool:
    """Runs black and white through the ops that come before the first real layer."""
    if seen.dtypes[tensor] == tf.uint8:
        return True
    opening = {producer(tensor)}
    for name, node in graph.nodes.items():
        operands = [producer(one) for one in graph.data_inputs(node)]
        if operands and node.op in _SCALING_OPS and opening.issuperset(operands):
            opening.add(name)
    entry = next(
        (
            node
            for name, node in graph.nodes.items()
            if name not in opening and _reads(graph, node, opening)
        ),
        None,
    )
    if entry is None or not seen.dtypes[tensor].is_floating:
        return False
    scaled = next(one for one in entry.input if producer(one) in opening)
    if graph.ancestors([scaled]) - opening & graph.data_nodes or scaled == tensor:
        return False
    others = {one: tf.zeros(seen.shapes[one], seen.dtypes[one]) for one in graph.inputs}
    run = tf.function(
        lambda pixels: graph.replay(others | {tensor: pixels}, [scaled])[0], autograph=False
    )
    run = run.get_concrete_function(others[tensor])
    black, white = (run(others[tensor] + level).numpy() for level in (0, 255))
    return looks_like_pixel_scaling(black, white)


def _reads(graph: Graph, node: Node, names: set[str]) -> bool:
    return node.name in graph.data_nodes and any(producer(one) in names for one in node.input)
