"""Finds the masks that keep some of a layer's positions from the score, such as those of padded steps."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import tensorflow as tf

from gradserve_server.compiler.analysis.analyse import Analysis
from gradserve_server.compiler.analysis.grids import Grid, grid_of
from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.analysis.layouts import sources_of
from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import producer


@dataclass(frozen=True)
class Mask:
    """A tensor of the trunk with one value for each of the layer's positions."""

    tensor: str
    grid: Grid
    in_trunk: bool
    """Whether a recurrent layer has skipped the steps where it is false. Otherwise the head reads it."""


def find_masks(analysis: Analysis, layer: Layer, side_inputs: Sequence[str]) -> list[Mask]:
    """`side_inputs` are what the score reads from the trunk, beside the layer."""
    masks = []
    read_by_head = _leading_to(analysis, side_inputs, kinds.PASSIVE | kinds.ELEMENTWISE)
    for in_trunk, tensors in ((False, read_by_head), (True, _skipping_steps(analysis, layer))):
        grids = {
            tensor: grid
            for tensor in tensors
            if tensor in side_inputs or not analysis.seen.dtypes[tensor].is_floating
            if (grid := _grid_like(analysis, tensor, layer))
        }
        for tensor, grid in grids.items():
            node = analysis.traced.graph.nodes[producer(tensor)]
            is_copy = node.op in kinds.RESHAPES and node.op != "Cast" and node.input[0] in grids
            if not is_copy:
                masks.append(Mask(tensor, grid, in_trunk))
    return masks


def unmasked(
    mask: Mask, value: tf.Tensor, has_gradient: tf.Tensor, batch: tf.Tensor | int
) -> tf.Tensor:
    """1 at the positions that a mask lets through. That and `has_gradient` are (batch, position).

    A head may read a mask either way round, or only for part of its work. So the positions of one value count as
    masked only if none of them has a gradient, while others do. Max pooling alone leaves some of each with none.
    """
    is_set = tf.cast(tf.reshape(mask.grid.view([value], batch), [batch, -1]) != 0, tf.float32)
    if mask.in_trunk:
        return is_set
    set_counts = tf.reduce_max(has_gradient * is_set, axis=1, keepdims=True)
    unset_counts = tf.reduce_max(has_gradient * (1 - is_set), axis=1, keepdims=True)
    return is_set * tf.maximum(set_counts, 1 - unset_counts) + (1 - is_set) * tf.maximum(
        unset_counts, 1 - set_counts
    )


def _leading_to(analysis: Analysis, tensors: Iterable[str], through: Collection[str]) -> list[str]:
    """The tensors, and those that they are made from by the given ops alone."""
    graph = analysis.traced.graph
    found: dict[str, None] = {}
    pending = [tensor for tensor in tensors if tensor in analysis.layouts]
    while pending:
        tensor = pending.pop()
        node = graph.nodes[producer(tensor)]
        if tensor not in found and node.op in through:
            pending += graph.data_inputs(node)
        found[tensor] = None
    return list(found)


def _skipping_steps(analysis: Analysis, layer: Layer) -> Iterator[str]:
    """The masks of recurrent layers, if every path from the inputs to the layer goes through one."""
    graph, dtypes = analysis.traced.graph, analysis.seen.dtypes
    upstream = graph.ancestors(layer.tensors)
    masked_loops, masks = set(), []
    for name, node in graph.nodes.items():
        if name in upstream and node.op in kinds.LOOPS:
            for steps in (graph.nodes[producer(tensor)] for tensor in graph.data_inputs(node)):
                if steps.op == "TensorListFromTensor" and dtypes[steps.input[0]] == tf.bool:
                    masked_loops.add(name)
                    masks.append(steps.input[0])
    if not masks:
        return
    stop = {
        tensor
        for tensor in graph.consumers
        if producer(tensor) in masked_loops or tensor not in analysis.layouts
    }
    if graph.ancestors(layer.tensors, stop).isdisjoint(map(producer, graph.inputs)):
        yield from _leading_to(analysis, masks, (kinds.RESHAPES - {"Cast"}) | {"ReverseV2"})


def _grid_like(analysis: Analysis, tensor: str, layer: Layer) -> Grid | None:
    """The tensor's grid, if it has one channel and the layer's own cells."""
    layout = analysis.layouts[tensor]
    grid = grid_of(
        [layout], set().union(*map(sources_of, layout.axes)), analysis.layers.open_sources
    )
    if not (grid and grid.sources and layer.grid and layer.grid.sources) or grid.shape != (
        *layer.grid.shape[:-1],
        1,
    ):
        return None
    # Another input may be a mask and nothing else. If it has features of its own, its mask is for those.
    if grid.sources != layer.grid.sources and not analysis.layers.positions.isdisjoint(
        grid.sources
    ):
        return None
    for own, layers in zip(grid.positions, layer.grid.positions, strict=True):
        mask_cells, layer_cells = (
            analysis.walk.trial.value(factor.cells) for factor in (own, layers)
        )
        if (mask_cells.length, mask_cells.spacing) != (layer_cells.length, layer_cells.spacing):
            return None
    return grid
