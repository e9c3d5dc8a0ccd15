"""Finds the masks that keep some of a layer's positions from the score, such as padded steps."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from gradserve_server.compiler.analysis.analyse import Analysis
from gradserve_server.compiler.analysis.grids import Grid, grid_of
from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.analysis.layouts import Source, size_of, sources_of
from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import producer

# These keep a mask's values and its type.
_COPIES = kinds.RESHAPES - {"Cast"}


@dataclass(frozen=True)
class Mask:
    """A tensor of the trunk with one value for each of the layer's positions."""

    tensor: str
    grid: Grid
    in_trunk: bool
    """Whether a recurrent layer skipped the steps where it is false. If not, the head reads it."""


def find_masks(analysis: Analysis, layer: Layer, side_inputs: Sequence[str]) -> list[Mask]:
    """Lists the tensors that may mask a layer's positions.

    `side_inputs` are what the score reads from the trunk, beside the layer.
    """
    graph, dtypes = analysis.traced.graph, analysis.seen.dtypes
    read_by_head = _leading_to(analysis, side_inputs, kinds.PASSIVE | kinds.ELEMENTWISE)
    masks = []
    for in_trunk, tensors in ((False, read_by_head), (True, _recurrent_masks(analysis, layer))):
        grids = {}
        for tensor in tensors:
            if tensor not in side_inputs and dtypes[tensor].is_floating:
                continue
            grid = _grid_like(analysis, tensor, layer)
            if grid:
                grids[tensor] = grid
        for tensor, grid in grids.items():
            node = graph.node_of(tensor)
            is_copy = node.op in _COPIES and node.input[0] in grids
            if not is_copy:
                masks.append(Mask(tensor, grid, in_trunk))
    return masks


def unmasked(
    mask: Mask, value: tf.Tensor, has_gradient: tf.Tensor, batch: tf.Tensor | int
) -> tf.Tensor:
    """Returns 1 at the positions that a mask lets through, and 0 at the others.

    The result and `has_gradient` are (batch, position).

    A head may read a mask either way round, or only for part of its work. So the positions of one
    value count as masked only if none of them has a gradient, while others do. Max pooling alone
    leaves some of each value with none.
    """
    by_position = tf.reshape(mask.grid.view([value], batch), [batch, -1])
    is_set = tf.cast(by_position != 0, tf.float32)
    if mask.in_trunk:
        return is_set
    is_unset = 1 - is_set
    set_has_gradient = tf.reduce_max(has_gradient * is_set, axis=1, keepdims=True)
    unset_has_gradient = tf.reduce_max(has_gradient * is_unset, axis=1, keepdims=True)
    set_passes = tf.maximum(set_has_gradient, 1 - unset_has_gradient)
    unset_passes = tf.maximum(unset_has_gradient, 1 - set_has_gradient)
    return is_set * set_passes + is_unset * unset_passes


def _leading_to(analysis: Analysis, tensors: Iterable[str], through: Collection[str]) -> list[str]:
    """Lists the tensors, and those that they are made from by the given ops alone."""
    graph = analysis.traced.graph
    found: dict[str, None] = {}
    pending = [tensor for tensor in tensors if tensor in analysis.layouts]
    while pending:
        tensor = pending.pop()
        node = graph.node_of(tensor)
        if tensor not in found and node.op in through:
            pending += graph.data_inputs(node)
        found[tensor] = None
    return list(found)


def _recurrent_masks(analysis: Analysis, layer: Layer) -> list[str]:
    """Lists the masks of recurrent layers, if every path to the layer goes through one."""
    graph, dtypes = analysis.traced.graph, analysis.seen.dtypes
    upstream = graph.ancestors(layer.tensors)
    masked_loops = set()
    masks = []
    for name, node in graph.nodes.items():
        if name not in upstream or node.op not in kinds.LOOPS:
            continue
        for steps in map(graph.node_of, graph.data_inputs(node)):
            if steps.op == "TensorListFromTensor" and dtypes[steps.input[0]] == tf.bool:
                masked_loops.add(name)
                masks.append(steps.input[0])
    if not masks:
        return []
    stop = {
        tensor
        for tensor in graph.consumers
        if producer(tensor) in masked_loops or tensor not in analysis.layouts
    }
    around_the_loops = graph.ancestors(layer.tensors, stop)
    if any(producer(tensor) in around_the_loops for tensor in graph.inputs):
        return []
    return _leading_to(analysis, masks, _COPIES | {"ReverseV2"})


def _grid_like(analysis: Analysis, tensor: str, layer: Layer) -> Grid | None:
    """Returns the tensor's grid, if it has one channel and the layer's own cells."""
    if not layer.grid or not layer.grid.sources:
        return None
    positions = _position_sources(analysis, tensor, layer.grid)
    grid = grid_of([analysis.layouts[tensor]], positions, analysis.layers.open_sources)
    if not grid or not grid.sources or grid.shape != (*layer.grid.shape[:-1], 1):
        return None
    # Another input may be a mask and nothing else. If it has features, its mask is for those.
    has_features = not analysis.layers.positions.isdisjoint(grid.sources)
    if grid.sources != layer.grid.sources and has_features:
        return None
    trial = analysis.walk.trial
    for mask_factor, layer_factor in zip(grid.positions, layer.grid.positions, strict=True):
        mask_cells = trial.value(mask_factor.cells)
        layer_cells = trial.value(layer_factor.cells)
        if (mask_cells.length, mask_cells.spacing) != (layer_cells.length, layer_cells.spacing):
            return None
    return grid


def _position_sources(analysis: Analysis, tensor: str, layer_grid: Grid) -> set[Source]:
    """Returns the sources of a possible mask, less that of its single channel.

    The values of the layer's own input are a signal and not a mask, even with one channel. They
    keep that source, and so never fit the layer's grid.
    """
    layer_input, _ = layer_grid.sources[0]
    is_floating = analysis.seen.dtypes[tensor].is_floating
    positions = set()
    for axis in analysis.layouts[tensor].axes:
        for source in sources_of(axis):
            is_signal = is_floating and source[0] == layer_input
            if size_of(axis) > 1 or source in layer_grid.sources or is_signal:
                positions.add(source)
    return positions
