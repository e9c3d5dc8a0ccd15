"""Rules for loops and conditionals, which keep positions only if every op in their bodies does."""

from collections.abc import Iterator
from dataclasses import replace

import tensorflow as tf

from gradserve_server.compiler.analysis.axes.joining import join
from gradserve_server.compiler.analysis.axes.op import Op
from gradserve_server.compiler.analysis.layouts import (
    Layout,
    is_followed,
    size_of,
    sources_of,
    unfollowed,
)
from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import functions_called, producer
from gradserve_server.compiler.graph.ops import Node
from gradserve_server.geometry import moves

# What a recurrent cell does to one step. Convolutions of stride 1 trim both ends of an axis alike.
_IN_A_CELL = {
    "Conv2D",
    "Conv3D",
    "ExpandDims",
    "MatMul",
    "Squeeze",
    "TensorListGetItem",
    "TensorListSetItem",
}
_KEEP_POSITIONS = kinds.ELEMENTWISE | kinds.NORMALISERS | {"IdentityN"}


def conditional(op: Op) -> Layout:
    """Joins the operands that have the result's shape, if neither branch moves anything."""
    branches = [layout for layout in op.data if tuple(map(size_of, layout.axes)) == op.shape]
    if not branches or any(node.op not in _KEEP_POSITIONS for node in _ops_on_positions(op)):
        return op.unknown()
    axes = [
        join(op, [layout.axes[place] for layout in branches], size)
        for place, size in enumerate(op.shape)
    ]
    return op.layout(axes)


def carry_list(op: Op) -> Layout:
    """Gives a loop's list of steps the layout of the sequence that went in."""
    if op.node.op not in kinds.LOOPS:
        return op.data[0]
    lists = [
        layout
        for tensor, layout in zip(op.node.input, op.operands, strict=True)
        if layout and op.walk.seen.dtypes[tensor] == tf.variant
    ]
    if not lists:
        return Layout((), is_input=False)
    sequence = max(lists, key=lambda layout: sum(map(is_followed, layout.axes)))
    if all(_is_centred(node) for node in _ops_on_positions(op)):
        return sequence
    within_a_step = [unfollowed(axis, size_of(axis)) for axis in sequence.axes[1:]]
    return replace(sequence, axes=(*sequence.axes[:1], *within_a_step))


def stack_list(op: Op) -> Layout:
    """Puts each step at its own position. A convolutional cell may have trimmed the other axes."""
    axes = op.axes
    for place, size in enumerate(op.shape[1:-1], start=1):
        trimmed = size_of(axes[place]) - size
        if trimmed > 0:
            axes[place] = op.moved(axes[place], size, moves.window, trimmed + 1, 1, 1, False)
    layout = op.layout([*axes[:-1], ()], weighted=True)
    if not any(map(sources_of, layout.axes[1:])):
        return layout
    # A convolutional cell's last state has pooled the steps away, so its map covers them all.
    return replace(layout, filtered_along=layout.filtered_along | sources_of(axes[0]))


def _is_centred(node: Node) -> bool:
    """Whether an op in a loop leaves each cell at the centre of what it reads."""
    if node.op in kinds.CONVOLUTIONS and set(node.attr["strides"].list.i) != {1}:
        return False
    return node.op in _KEEP_POSITIONS or node.op in _IN_A_CELL


def _ops_on_positions(op: Op) -> Iterator[Node]:
    """Yields the ops in a node's bodies that depend on the model's input, other than statistics."""
    graph = op.walk.graph
    operands = op.node.input
    if op.node.op in kinds.CONDITIONALS:
        operands = operands[1:]  # The first is the condition.
    for body in functions_called([op.node], graph.library).values():
        nodes = {node.name: node for node in body.node_def}
        data = set()
        for argument, tensor in zip(body.signature.input_arg, operands, strict=False):
            if producer(tensor) in graph.data_nodes:
                data.add(argument.name)
        for node in _descendants(nodes, data):
            if not _is_statistic(node, nodes):
                yield node


def _descendants(nodes: dict[str, Node], arguments: set[str]) -> Iterator[Node]:
    """Yields a body's nodes that depend on the values of `arguments`. A body is not sorted."""
    reached = set(arguments)
    waiting = [node for node in nodes.values() if node.op != "Shape"]
    while True:
        ready = [node for node in waiting if not reached.isdisjoint(map(_name_of, node.input))]
        if not ready:
            return
        yield from ready
        reached.update(node.name for node in ready)
        waiting = [node for node in waiting if node.name not in reached]


def _is_statistic(node: Node, nodes: dict[str, Node]) -> bool:
    """Whether a node is a reduction whose result broadcasts back onto the axes that it came from.

    That is so if it keeps the reduced axes, or if they are the leading ones.
    """
    if node.op not in kinds.REDUCTIONS:
        return False
    if "keep_dims" in node.attr and node.attr["keep_dims"].b:
        return True
    axes = nodes.get(_name_of(node.input[1]))
    if axes is None or axes.op != "Const":
        return False
    reduced = sorted(tf.make_ndarray(axes.attr["value"].tensor).ravel())
    return reduced == list(range(len(reduced)))


def _name_of(tensor: str) -> str:
    """Names the node or the argument that a tensor inside a body comes from."""
    return tensor.partition(":")[0]
