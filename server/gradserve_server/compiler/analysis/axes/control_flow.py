"""Rules for loops and conditionals, whose bodies keep positions only if every op in them is known to."""

from collections.abc import Iterator
from dataclasses import replace

from gradserve_server.compiler.analysis.axes.joining import join
from gradserve_server.compiler.analysis.axes.op import Op
from gradserve_server.compiler.analysis.layouts import Layout, is_followed, size_of, unfollowed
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
    branches = [layout for layout in op.data if tuple(map(size_of, layout.axes)) == op.shape]
    if not branches or any(node.op not in _KEEP_POSITIONS for node in _ops_on_positions(op)):
        return op.unknown()
    axes = [
        join(op, [layout.axes[place] for layout in branches], size)
        for place, size in enumerate(op.shape)
    ]
    return op.layout(axes)


def carry_list(op: Op) -> Layout:
    """A recurrent layer's list of steps keeps the layout of the sequence that went in."""
    if op.node.op not in kinds.LOOPS:
        return op.data[0]
    dtypes = op.walk.seen.dtypes
    lists = [
        layout
        for tensor, layout in zip(op.node.input, op.operands, strict=True)
        if layout and dtypes[tensor].name == "variant"
    ]
    if not lists:
        return Layout((), is_input=False)
    sequence = max(lists, key=lambda layout: sum(map(is_followed, layout.axes)))
    if all(_is_centred(node) for node in _ops_on_positions(op)):
        return sequence
    within_a_step = [unfollowed(axis, size_of(axis)) for axis in sequence.axes[1:]]
    return replace(sequence, axes=(*sequence.axes[:1], *within_a_step))


def stack_list(op: Op) -> Layout:
    """The steps, each at its own position. A convolutional cell may have trimmed the other axes."""
    axes = op.axes
    for place, size in enumerate(op.shape[1:-1], 1):
        trimmed = size_of(axes[place]) - size
        if trimmed > 0:
            axes[place] = op.moved(axes[place], size, moves.window, trimmed + 1, 1, 1, False)
    return op.layout([*axes[:-1], ()], weighted=True)


def _is_centred(node: Node) -> bool:
    if node.op in kinds.CONVOLUTIONS and set(node.attr["strides"].list.i) != {1}:
        return False
    return node.op in _KEEP_POSITIONS or node.op in _IN_A_CELL


def _ops_on_positions(op: Op) -> Iterator[Node]:
    """The ops in a node's bodies that read what the model's input has led to."""
    graph = op.walk.graph
    operands = op.node.input[1:] if op.node.op in kinds.CONDITIONALS else op.node.input
    for body in functions_called([op.node], graph.library).values():
        arguments = zip(body.signature.input_arg, operands, strict=False)
        carriers = {
            argument.name for argument, tensor in arguments if producer(tensor) in graph.data_nodes
        }
        waiting = [node for node in body.node_def if node.op != "Shape"]
        while ready := [
            node for node in waiting if any(name.split(":")[0] in carriers for name in node.input)
        ]:
            carriers.update(node.name for node in ready)
            waiting = [node for node in waiting if node.name not in carriers]
            yield from ready
