"""Follows each input axis through the graph, to learn what every tensor's axes stand for.

This one pass is what finds the channel axis, puts a transformer's patches back on their grid and a
video's frames back in order, and undoes transposes, whatever the architecture.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradserve_server.graph import Graph
from gradserve_server.models.layouts import (
    BATCH,
    WHOLE,
    Axis,
    Factor,
    Layout,
    as_padding,
    is_followed,
    resized,
    size_of,
    sources_of,
)
from gradserve_server.models.probing import Observation
from gradserve_server.ops import Node

CONVOLUTIONS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "Conv3DBackpropInputV2"}
PRODUCTS = {"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"}
REDUCTIONS = {"Max", "Mean", "Min", "Prod", "Sum"}
POOLS = {"AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D"}
PADS = {"MirrorPad", "Pad", "PadV2"}


@dataclass(frozen=True)
class _Op:
    """A node, with the layouts of its operands (None for weights and constants) and one output's shape."""

    node: Node
    operands: list[Layout | None]
    shape: tuple[int, ...]
    index: int
    seen: Observation

    @property
    def data(self) -> list[Layout]:
        return [layout for layout in self.operands if layout is not None]

    @property
    def axes(self) -> list[Axis]:
        return list(self.data[0].axes)

    def argument(self, place: int) -> list[int]:
        return np.ravel(self.seen.values[self.node.input[place]]).tolist()

    def layout(self, axes: Sequence[Axis], *, weighted: bool = False) -> Layout:
        fitted = tuple(resized(axis, size) for axis, size in zip(axes, self.shape, strict=True))
        along = [*(layout.filtered_along for layout in self.data), *(map(sources_of, fitted) if weighted else ())]
        return Layout(
            fitted,
            frame=next((layout.frame for layout in self.data if layout.frame), None),
            filtered_along=frozenset().union(*along),
            is_input=not weighted and all(layout.is_input for layout in self.data),
        )


def follow_axes(graph: Graph, seen: Observation) -> dict[str, Layout]:
    layouts = {
        tensor: Layout(
            tuple(
                (Factor(size, (place, axis - 1) if axis else BATCH),) for axis, size in enumerate(seen.shapes[tensor])
            )
        )
        for place, tensor in enumerate(graph.inputs)
    }
    outputs: dict[str, list[int]] = {}
    for tensor in seen.shapes.keys() - layouts.keys():
        name, _, number = tensor.rpartition(":")
        outputs.setdefault(name, []).append(int(number))
    for name, node in graph.nodes.items():
        for index in outputs.get(name, ()) if name in graph.data_nodes else ():
            tensor = f"{name}:{index}"
            op = _Op(node, [layouts.get(one) for one in node.input], seen.shapes[tensor], index, seen)
            rule = _carry_list if seen.dtypes[tensor].name == "variant" else _RULES.get(node.op, _broadcast)
            try:
                layouts[tensor] = rule(op)
            except (ValueError, IndexError):  # The op is used in a way that its rule does not describe.
                layouts[tensor] = _unknown(op)
    return layouts


def _unknown(op: _Op) -> Layout:
    batched = op.shape[:1] == (op.seen.batch,)
    axes = [(Factor(size, BATCH if batched and not place else None),) for place, size in enumerate(op.shape)]
    return replace(op.layout(axes), is_input=False)


def _broadcast(op: _Op) -> Layout:
    """Element-wise ops, pooling, padding, resizing: each axis keeps the best meaning that an operand has."""
    rank = len(op.shape)
    if not any(len(layout.axes) == rank for layout in op.data):
        return _unknown(op)
    axes = []
    for place, size in enumerate(op.shape):
        options = [layout.axes[place - rank] for layout in op.data if rank - place <= len(layout.axes) <= rank]
        axes.append(max(options, key=lambda axis: (size_of(axis) == size, is_followed(axis), _is_whole(axis))))
    return op.layout(axes)


def _is_whole(axis: Axis) -> bool:
    return all(factor.span == WHOLE for factor in axis)


def _pad(op: _Op) -> Layout:
    amounts = op.argument(1)
    return op.layout(
        [
            _window(axis, -before, size - before)
            for axis, before, size in zip(op.axes, amounts[::2], op.shape, strict=True)
        ]
    )


def _window(axis: Axis, start: int, stop: int) -> Axis:
    plain = len(axis) == 1 and axis[0].source not in (None, BATCH)
    return (axis[0].window(start, stop),) if plain and (start, stop) != (0, axis[0].size) else axis


def _slide(op: _Op) -> Layout:
    """Convolution and pooling. Padding that only makes up for the window's width moves nothing."""
    strides = op.node.attr["strides"].list.i if "strides" in op.node.attr else [math.inf] * len(op.shape)
    axes = []
    for axis, size, stride in zip(map(as_padding, op.axes), op.shape, strides, strict=True):
        before = axis[0].unpadded if len(axis) == 1 else None
        used_up = before and (stride == math.inf or (size - 1) * stride <= before.size)
        axes.append((before,) if before and used_up else axis)
    if weighted := op.node.op in CONVOLUTIONS:
        axes[1 if op.node.attr["data_format"].s.startswith(b"NC") else -1] = ()
    return op.layout(axes, weighted=weighted)


def _branch(op: _Op) -> Layout:
    """What a conditional does to an axis whose length it changes cannot be seen from outside."""
    lengths = [tuple(map(size_of, layout.axes)) for layout in op.data]
    return _broadcast(op) if op.shape in lengths else _unknown(op)


def _multiply_matrices(op: _Op) -> Layout:
    left, right = op.operands[:2]
    flags = ("transpose_a", "transpose_b") if op.node.op == "MatMul" else ("adj_x", "adj_y")
    rows = left.axes[-1 if op.node.attr[flags[0]].b else -2] if left else ()
    columns = right.axes[-2 if op.node.attr[flags[1]].b else -1] if right else ()
    return op.layout([*max((layout.axes for layout in op.data), key=len)[:-2], rows, columns], weighted=True)


def _einsum(op: _Op) -> Layout:
    terms, _, result = op.node.attr["equation"].s.decode().partition("->")
    by_letter: dict[str, Axis] = {}
    for term, layout in zip(terms.split(","), op.operands, strict=True):
        if layout:
            by_letter = dict(zip(_spelled_out(term, len(layout.axes)), layout.axes, strict=True)) | by_letter
    return op.layout([by_letter.get(letter, ()) for letter in _spelled_out(result, len(op.shape))], weighted=True)


def _spelled_out(term: str, rank: int) -> str:
    return term.replace("...", "9876543210"[10 - (rank - len(term) + 3) :])


def _transpose(op: _Op) -> Layout:
    return op.layout([op.axes[place] for place in op.argument(1)])


def _reshape(op: _Op) -> Layout:
    """Deals the factors out to the new axes in order, splitting one where an axis ends inside it."""
    pending = [factor for axis in op.axes for factor in axis]
    axes: list[Axis] = []
    for size in op.shape:
        axis = [pending.pop(0)] if size == 1 and pending and pending[0].size == 1 else []
        while (wanted := size // size_of(tuple(axis))) > 1:
            factor = pending.pop(0)
            if factor.size > wanted and factor.size % wanted == 0 and not factor.patches:
                pending.insert(0, replace(factor, size=factor.size // wanted, inner=True, unpadded=None))
                factor = replace(factor, size=wanted, unpadded=None)
            elif wanted % factor.size:
                return _unknown(op)
            if factor.size > 1 and axis and axis[-1].source == factor.source and not axis[-1].patches:
                axis[-1] = replace(axis[-1], size=axis[-1].size * factor.size)
            elif factor.size > 1:
                axis.append(factor)
        axes.append(tuple(axis))
    return replace(op.layout(axes), axes=tuple(axes))


def _squeeze(op: _Op) -> Layout:
    """Unlike a reshape, a squeeze says which axes of size 1 go."""
    named = op.node.attr["squeeze_dims"].list.i if op.node.op == "Squeeze" else ()
    return _without(op, named) if named else _reshape(op)


def _reduce(op: _Op) -> Layout:
    return _broadcast(op) if len(op.shape) == len(op.axes) else _without(op, op.argument(1))


def _without(op: _Op, places: Sequence[int]) -> Layout:
    dropped = {place % len(op.axes) for place in places}
    return op.layout([axis for place, axis in enumerate(op.axes) if place not in dropped])


def _concatenate(op: _Op) -> Layout:
    place = op.argument(-1)[0]
    axes = list(_broadcast(op).axes)
    pieces = [layout.axes[place] for layout in op.data]
    if len(pieces) == 1 and is_followed(piece := pieces[0]):  # The other operands are learned tokens.
        first = next(at for at, layout in enumerate(op.operands) if layout)
        leading = _tokens_before(op, first, place) + piece[0].leading_tokens
        axes[place] = (Factor(op.shape[place], patches=piece[0].patches or piece, leading_tokens=leading),)
    else:
        axes[place] = _joined(pieces)
    return op.layout(axes)


def _joined(pieces: list[Axis]) -> Axis:
    """Pieces of one source make one axis again if they follow on from each other, or are its repeated steps."""
    factors = [piece[0] for piece in pieces if len(piece) == 1]
    if len(factors) < len(pieces) or len({factor.source for factor in factors}) > 1:
        return ()
    in_turn = all(one.span[1] == following.span[0] for one, following in itertools.pairwise(factors))
    if in_turn or factors[0].source == BATCH or all(factor.size == 1 for factor in factors):
        return (replace(factors[0], span=(factors[0].span[0], factors[-1].span[1])),)
    return ()


def _tokens_before(op: _Op, first: int, place: int) -> int:
    return sum(op.seen.shapes[tensor][place] for tensor in op.node.input[:first])


def _reverse(op: _Op) -> Layout:
    places = {place % len(op.shape) for place in op.argument(1)}
    return op.layout([_flipped(axis) if place in places else axis for place, axis in enumerate(op.axes)])


def _flipped(axis: Axis) -> Axis:
    return tuple(replace(factor, flipped=not factor.flipped) for factor in axis)


def _slice(op: _Op) -> Layout:
    windows = zip(op.axes, op.argument(1), op.shape, strict=True)
    return op.layout([_window(axis, start, start + size) for axis, start, size in windows])


def _strided_slice(op: _Op) -> Layout:
    def masked(name: str, place: int) -> bool:
        return bool(op.node.attr[f"{name}_mask"].i >> place & 1)

    entries = list(enumerate(zip(op.argument(1), op.argument(2), op.argument(3), strict=True)))
    indexed = sum(not (masked("ellipsis", place) or masked("new_axis", place)) for place, _ in entries)
    remaining, axes, frame = op.axes, list[Axis](), None
    for place, (start, stop, step) in entries:
        if masked("ellipsis", place):
            axes += [remaining.pop(0) for _ in range(len(op.axes) - indexed)]
        elif masked("new_axis", place):
            axes.append(())
        elif masked("shrink_axis", place):
            frame = _frame(remaining.pop(0), start)
        else:
            window = slice(None if masked("begin", place) else start, None if masked("end", place) else stop, step)
            axes.append(_sliced(remaining.pop(0), window))
    layout = op.layout(axes + remaining)
    return replace(layout, frame=frame or layout.frame)


def _sliced(axis: Axis, window: slice) -> Axis:
    start, stop, step = window.indices(size_of(axis))
    if step < 0:
        return _flipped(axis)
    return _window(axis, start, stop) if step == 1 else axis


def _frame(axis: Axis, index: int) -> tuple[Factor, int] | None:
    return (axis[0], index % axis[0].size) if len(axis) == 1 and axis[0].source else None


def _unstack(op: _Op) -> Layout:
    place = op.node.attr["axis"].i
    return replace(_without(op, [place]), frame=_frame(op.axes[place], op.index))


def _stack(op: _Op) -> Layout:
    frames = [layout.frame for layout in op.data if layout.frame]
    in_order = bool(frames) and [index for _, index in frames] == list(range(frames[0][0].size))
    axes = op.axes
    axes.insert(op.node.attr["axis"].i % len(op.shape), (frames[0][0],) if in_order else ())
    return replace(op.layout(axes), frame=None)


def _look_up(op: _Op) -> Layout:
    """An embedding or a one-hot code: the indices' axes, then channels."""
    if op.node.op != "OneHot" and op.operands[0] is not None:
        return _broadcast(op)
    return op.layout([*op.axes, *[()] * (len(op.shape) - len(op.axes))], weighted=True)


def _carry_list(op: _Op) -> Layout:
    """A recurrent layer's list of steps keeps the layout of the sequence that went in."""
    return max(op.data, key=lambda layout: sum(map(is_followed, layout.axes)))


def _stack_list(op: _Op) -> Layout:
    return op.layout([*op.axes[:-1], ()], weighted=True)


_RULES: dict[str, Callable[[_Op], Layout]] = {
    **dict.fromkeys((*CONVOLUTIONS, *POOLS, "SpaceToBatchND"), _slide),
    **dict.fromkeys(PADS, _pad),
    **dict.fromkeys(("If", "StatelessIf"), _branch),
    **dict.fromkeys(PRODUCTS, _multiply_matrices),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("GatherV2", "OneHot", "ResourceGather"), _look_up),
    "ConcatV2": _concatenate,
    "Einsum": _einsum,
    "ExpandDims": _reshape,
    "Pack": _stack,
    "Reshape": _reshape,
    "ReverseV2": _reverse,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "TensorListStack": _stack_list,
    "Transpose": _transpose,
    "Unpack": _unstack,
}
