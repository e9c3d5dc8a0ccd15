"""Follows each input axis through the graph, to learn what every tensor's axes stand for.

This one pass is what finds the channel axis, puts a transformer's patches back on their grid and a
video's frames back in order, and undoes transposes, whatever the architecture.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradserve_server.graph import Graph
from gradserve_server.models.probing import Observation
from gradserve_server.ops import Node

Source = tuple[int, int]
"""An input's place, and an axis of its samples."""
BATCH: Source = (-1, 0)

CONVOLUTIONS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "Conv3DBackpropInputV2"}
PRODUCTS = {"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"}
REDUCTIONS = {"Max", "Mean", "Min", "Prod", "Sum"}


@dataclass(frozen=True)
class Factor:
    """A run of elements along one source. A reshape can put several factors in one axis."""

    size: int
    source: Source | None = None
    """None for channels, and for whatever could not be followed."""
    flipped: bool = False
    span: tuple[float, float] = (0, 1)
    """The fraction of the source that is covered: less than all if the model crops its input."""
    patches: tuple["Factor", ...] = ()
    """Set for a token axis: these factors, with learned tokens before or after them."""
    leading_tokens: int = 0


Axis = tuple[Factor, ...]


@dataclass(frozen=True)
class Layout:
    axes: tuple[Axis, ...]
    frame: tuple[Factor, int] | None = None
    """Set if the tensor comes from one index along a source."""
    untouched: bool = True
    """Whether the input has been neither padded nor filtered, so that a slice of it is a crop."""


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

    def layout(self, axes: Sequence[Axis]) -> Layout:
        fitted = tuple(_resized(axis, size) for axis, size in zip(axes, self.shape, strict=True))
        frame = next((layout.frame for layout in self.data if layout.frame), None)
        filters = self.node.op in CONVOLUTIONS | PRODUCTS or "Pad" in self.node.op or "Pool" in self.node.op
        return Layout(fitted, frame, not filters and all(layout.untouched for layout in self.data))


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


def size_of(axis: Axis) -> int:
    return math.prod(factor.size for factor in axis)


def is_followed(axis: Axis) -> bool:
    return any(factor.source or factor.patches for factor in axis)


def _resized(axis: Axis, size: int) -> Axis:
    """The axis after an op that kept its meaning but perhaps not its length."""
    if size_of(axis) == size and axis:
        return axis
    if len(axis) == 1 and axis[0].patches:
        return _resized(axis[0].patches, size)
    sources = {factor.source for factor in axis if factor.source}
    return (replace(axis[0], size=size),) if len(sources) == 1 and axis[0].source else (Factor(size),)


def _unknown(op: _Op) -> Layout:
    batched = op.shape[:1] == (op.seen.batch,)
    axes = [(Factor(size, BATCH if batched and not place else None),) for place, size in enumerate(op.shape)]
    return Layout(tuple(axes), untouched=False)


def _broadcast(op: _Op) -> Layout:
    """Element-wise ops, pooling, padding, resizing: each axis keeps the best meaning that an operand has."""
    rank = len(op.shape)
    if not any(len(layout.axes) == rank for layout in op.data):
        return _unknown(op)
    axes = []
    for place, size in enumerate(op.shape):
        options = [layout.axes[place - rank] for layout in op.data if rank - place <= len(layout.axes) <= rank]
        axes.append(max(options, key=lambda axis: (size_of(axis) == size, is_followed(axis))))
    return op.layout(axes)


def _convolve(op: _Op) -> Layout:
    axes = op.axes
    axes[1 if op.node.attr["data_format"].s.startswith(b"NC") else -1] = ()
    return op.layout(axes)


def _multiply_matrices(op: _Op) -> Layout:
    left, right = op.operands[:2]
    flags = ("transpose_a", "transpose_b") if op.node.op == "MatMul" else ("adj_x", "adj_y")
    rows = left.axes[-1 if op.node.attr[flags[0]].b else -2] if left else ()
    columns = right.axes[-2 if op.node.attr[flags[1]].b else -1] if right else ()
    return op.layout([*max((layout.axes for layout in op.data), key=len)[:-2], rows, columns])


def _einsum(op: _Op) -> Layout:
    terms, _, result = op.node.attr["equation"].s.decode().partition("->")
    by_letter: dict[str, Axis] = {}
    for term, layout in zip(terms.split(","), op.operands, strict=True):
        if layout:
            by_letter = dict(zip(_spelled_out(term, len(layout.axes)), layout.axes, strict=True)) | by_letter
    return op.layout([by_letter.get(letter, ()) for letter in _spelled_out(result, len(op.shape))])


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
                pending.insert(0, replace(factor, size=factor.size // wanted))
                factor = replace(factor, size=wanted)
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
    elif len({tuple(factor.source for factor in piece) for piece in pieces}) > 1:
        axes[place] = ()
    return op.layout(axes)


def _tokens_before(op: _Op, first: int, place: int) -> int:
    return sum(op.seen.shapes[tensor][place] for tensor in op.node.input[:first])


def _reverse(op: _Op) -> Layout:
    places = {place % len(op.shape) for place in op.argument(1)}
    return op.layout([_flipped(axis) if place in places else axis for place, axis in enumerate(op.axes)])


def _flipped(axis: Axis) -> Axis:
    return tuple(replace(factor, flipped=not factor.flipped) for factor in axis)


def _slice(op: _Op) -> Layout:
    windows = zip(op.axes, op.argument(1), op.shape, strict=True)
    return op.layout([_sliced(op, axis, slice(start, start + size)) for axis, start, size in windows])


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
            axes.append(_sliced(op, remaining.pop(0), window))
    layout = op.layout(axes + remaining)
    return replace(layout, frame=frame or layout.frame)


def _sliced(op: _Op, axis: Axis, window: slice) -> Axis:
    if (window.step or 1) < 0:
        return _flipped(axis)
    if len(axis) != 1 or not op.data[0].untouched or (window.step or 1) > 1 or axis[0].source in (None, BATCH):
        return axis
    (factor,) = axis
    start, stop, _ = window.indices(factor.size)
    if factor.flipped:
        start, stop = factor.size - stop, factor.size - start
    low, high = factor.span
    span = (low + (high - low) * start / factor.size, low + (high - low) * stop / factor.size)
    return (replace(factor, span=span),)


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
    return replace(op.layout([*op.axes, *[()] * (len(op.shape) - len(op.axes))]), untouched=False)


def _carry_list(op: _Op) -> Layout:
    """A recurrent layer's list of steps keeps the layout of the sequence that went in."""
    return max(op.data, key=lambda layout: sum(map(is_followed, layout.axes)))


def _stack_list(op: _Op) -> Layout:
    return replace(op.layout([*op.axes[:-1], ()]), untouched=False)


_RULES: dict[str, Callable[[_Op], Layout]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolve),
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
