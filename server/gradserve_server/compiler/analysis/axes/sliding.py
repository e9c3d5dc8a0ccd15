"""Rules for ops that slide a window or change a resolution: convolution, pooling, padding and resizing."""

import math
from dataclasses import replace

from gradserve_server.compiler.analysis.axes.op import Op
from gradserve_server.compiler.analysis.layouts import (
    Axis,
    Factor,
    Layout,
    as_positions,
    is_followed,
    size_of,
)
from gradserve_server.compiler.graph import kinds
from gradserve_server.geometry import moves
from gradserve_server.geometry.formulas import UnknownPlace

# How many cells on either side each kind of interpolation reads.
_RADII = {"ResizeArea": 0.5, "ResizeNearestNeighbor": 0.5, "ResizeBilinear": 1, "ResizeBicubic": 2}
_WIDEST_RADIUS = 5


def convolve(op: Op) -> Layout:
    if op.operands[0] is None:  # The input makes only the kernel.
        return op.unknown()
    kernel = op.walk.seen.shapes[op.node.input[1]]
    return _slide(op, dict(zip(op.position_axes, kernel, strict=False)), "dilations", weighted=True)


def pool(op: Op) -> Layout:
    return _slide(op, dict(enumerate(op.node.attr["ksize"].list.i)), "", weighted=False)


def extract_patches(op: Op) -> Layout:
    return _slide(op, dict(enumerate(op.node.attr["ksizes"].list.i)), "rates", weighted=False)


def convolve_transposed(op: Op) -> Layout:
    image = op.operands[2]
    if image is None or op.node.attr["padding"].s == b"EXPLICIT":
        return op.unknown()
    axes = list(image.axes)
    kernel = op.walk.seen.shapes[op.node.input[1]]
    counts = op.walk.numbers(op.node.input[0], op.shape)
    for place, size in zip(op.position_axes, kernel, strict=False):
        folded = _folded_dilation(axes[place])
        stride, dilation, same = _stepping(op, place, "dilations")
        if folded > 1:  # The count is that of one phase.
            margin = (size - 1) * folded
            axes[place] = op.moved(axes[place], op.shape[place], moves.full_window, margin)
        else:
            window = (size, stride, dilation, same, counts[place])
            axes[place] = op.moved(axes[place], op.shape[place], moves.transposed_window, *window)
    axes[op.channel_axis] = ()
    return op.layout(axes, weighted=True)


def space_to_batch(op: Op) -> Layout:
    """A dilated convolution begins so: it pads, and then deals the cells out to the batch in turn."""
    axes = op.axes
    amounts = op.numbers(2)
    for number, dilation in enumerate(op.observed(1)):
        place = number + 1
        size = op.shape[place]
        padded = op.moved(
            axes[place], size * dilation, moves.pad, *amounts[2 * number : 2 * number + 2]
        )
        run = as_positions(padded)
        axes[place] = (
            (replace(run, size=size, dilation=dilation),) if run and dilation > 1 else padded
        )
    return op.layout(axes)


def batch_to_space(op: Op) -> Layout:
    """A dilated convolution ends so: it takes the cells back from the batch, and cuts off the padding."""
    axes = op.axes
    amounts = op.numbers(2)
    for number, dilation in enumerate(op.observed(1)):
        place = number + 1
        if _folded_dilation(axes[place]) != dilation:
            return op.unknown()
        unfolded = tuple(
            replace(factor, size=factor.size * dilation, dilation=1) for factor in axes[place]
        )
        axes[place] = op.moved(
            unfolded, op.shape[place], moves.unpad, *amounts[2 * number : 2 * number + 2]
        )
    return op.layout(axes)


def space_to_depth(op: Op) -> Layout:
    block = op.node.attr["block_size"].i
    axes = op.axes
    for place in op.position_axes:
        axes[place] = op.moved(axes[place], op.shape[place], moves.window, block, block, 1, False)
    axes[op.channel_axis] = ()
    return op.layout(axes)


def depth_to_space(op: Op) -> Layout:
    axes = op.axes
    for place in op.position_axes:
        axes[place] = op.moved(
            axes[place], op.shape[place], moves.repeat, op.node.attr["block_size"].i
        )
    axes[op.channel_axis] = ()
    return op.layout(axes)


def pad(op: Op) -> Layout:
    amounts = op.numbers(1)
    margins = zip(op.axes, op.shape, amounts[::2], amounts[1::2], strict=True)
    return op.layout(
        [op.moved(axis, size, moves.pad, before, after) for axis, size, before, after in margins]
    )


def resize(op: Op) -> Layout:
    axes = op.axes
    counts = op.walk.numbers(op.node.input[1], op.shape[1:3])
    radius = _RADII.get(op.node.op, _WIDEST_RADIUS)
    for place, count in enumerate(counts, 1):
        axes[place] = op.moved(
            axes[place], op.shape[place], moves.resize, count, _anchor(op), radius
        )
    return op.layout(axes)


def _anchor(op: Op) -> str:
    """What a resize keeps in place."""
    attributes = op.node.attr
    if op.node.op == "ScaleAndTranslate":
        ratios = [op.shape[place] / size_of(op.axes[place]) for place in (1, 2)]
        scales = zip(op.observed(2), ratios, strict=True)
        if any(op.observed(3)) or not all(math.isclose(*pair, rel_tol=1e-4) for pair in scales):
            raise UnknownPlace
        return "edges"
    if attributes["align_corners"].b:
        return "corners"
    if op.node.op in ("ResizeArea", "ResizeNearestNeighbor") or attributes["half_pixel_centers"].b:
        return "edges"
    return "first"


def _slide(op: Op, sizes: dict[int, int], dilations: str, *, weighted: bool) -> Layout:
    """`sizes` is the window's size by axis, and `dilations` names the attribute that holds those."""
    axes = op.axes
    for place, size in sizes.items():
        axis = axes[place]
        if op.node.attr["padding"].s == b"EXPLICIT":
            before, after = op.node.attr["explicit_paddings"].list.i[2 * place : 2 * place + 2]
            axis = op.moved(axis, before + size_of(axis) + after, moves.pad, before, after)
        stride, dilation, same = _stepping(op, place, dilations)
        window = (size, stride, dilation * _folded_dilation(axis), same)
        axes[place] = op.moved(axis, op.shape[place], moves.window, *window)
        if (
            weighted and op.shape[place] > 1 and not is_followed(axes[place])
        ):  # Whatever it was before, it now holds positions.
            axes[place] = (Factor(op.shape[place], lost=True),)
    if op.node.op not in kinds.POOLS:
        axes[op.channel_axis] = ()
    return op.layout(axes, weighted=weighted)


def _stepping(op: Op, place: int, dilations: str) -> tuple[int, int, bool]:
    """The stride and the dilation along one axis, and whether the padding is SAME."""
    attributes = op.node.attr
    rates = attributes[dilations].list.i if dilations in attributes else ()
    return (
        attributes["strides"].list.i[place],
        rates[place] if rates else 1,
        attributes["padding"].s == b"SAME",
    )


def _folded_dilation(axis: Axis) -> int:
    return math.prod(factor.dilation for factor in axis)
