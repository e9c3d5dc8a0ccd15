"""Rules for ops that slide a window or change a resolution, such as convolution and resizing."""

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
    """Slides the kernel along each position axis, and makes new channels."""
    if op.operands[0] is None:  # The input makes only the kernel.
        return op.unknown()
    kernel = op.walk.seen.shapes[op.node.input[1]]
    sizes = dict(zip(op.position_axes, kernel, strict=False))
    return _slide(op, sizes, "dilations", weighted=True)


def pool(op: Op) -> Layout:
    """Slides the window along each axis."""
    sizes = dict(enumerate(op.node.attr["ksize"].list.i))
    return _slide(op, sizes, dilations="", weighted=False)


def extract_patches(op: Op) -> Layout:
    """Slides the window along each axis, and puts what it holds in the channels."""
    sizes = dict(enumerate(op.node.attr["ksizes"].list.i))
    return _slide(op, sizes, "rates", weighted=False)


def convolve_transposed(op: Op) -> Layout:
    """Spreads each cell over its kernel. The operands are the shape, the kernel and the image."""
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
    """Begins a dilated convolution: pads, and then deals the cells out to the batch in turn."""
    axes = op.axes
    amounts = op.numbers(2)
    for number, dilation in enumerate(op.observed(1)):
        place = number + 1
        size = op.shape[place]
        before, after = amounts[2 * number : 2 * number + 2]
        axes[place] = op.moved(axes[place], size * dilation, moves.pad, before, after)
        run = as_positions(axes[place])
        if run and dilation > 1:
            axes[place] = (replace(run, size=size, dilation=dilation),)
    return op.layout(axes)


def batch_to_space(op: Op) -> Layout:
    """Ends a dilated convolution: takes the cells back from the batch, and cuts off the padding."""
    axes = op.axes
    amounts = op.numbers(2)
    for number, dilation in enumerate(op.observed(1)):
        place = number + 1
        if _folded_dilation(axes[place]) != dilation:
            return op.unknown()
        unfolded = tuple(
            replace(factor, size=factor.size * dilation, dilation=1) for factor in axes[place]
        )
        before, after = amounts[2 * number : 2 * number + 2]
        axes[place] = op.moved(unfolded, op.shape[place], moves.unpad, before, after)
    return op.layout(axes)


def space_to_depth(op: Op) -> Layout:
    """Makes one cell of each block."""
    block = op.node.attr["block_size"].i
    axes = op.axes
    for place in op.position_axes:
        axes[place] = op.moved(axes[place], op.shape[place], moves.window, block, block, 1, False)
    axes[op.channel_axis] = ()
    return op.layout(axes)


def depth_to_space(op: Op) -> Layout:
    """Makes a block of each cell."""
    block = op.node.attr["block_size"].i
    axes = op.axes
    for place in op.position_axes:
        axes[place] = op.moved(axes[place], op.shape[place], moves.repeat, block)
    axes[op.channel_axis] = ()
    return op.layout(axes)


def pad(op: Op) -> Layout:
    """Adds cells on either side of each axis."""
    amounts = op.numbers(1)
    axes = []
    for place, (axis, size) in enumerate(zip(op.axes, op.shape, strict=True)):
        before, after = amounts[2 * place : 2 * place + 2]
        axes.append(op.moved(axis, size, moves.pad, before, after))
    return op.layout(axes)


def resize(op: Op) -> Layout:
    """Interpolates the rows and the columns."""
    axes = op.axes
    counts = op.walk.numbers(op.node.input[1], op.shape[1:3])
    radius = _RADII.get(op.node.op, _WIDEST_RADIUS)
    anchor = _anchor(op)
    for place, count in enumerate(counts, start=1):
        axes[place] = op.moved(axes[place], op.shape[place], moves.resize, count, anchor, radius)
    return op.layout(axes)


def _anchor(op: Op) -> str:
    """Says what a resize keeps in place, as `moves.resize` names it."""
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
    """Moves a window along some axes.

    `sizes` is the window's size by axis, and `dilations` names the attribute that holds those.
    """
    axes = op.axes
    for place, size in sizes.items():
        axis = axes[place]
        if op.node.attr["padding"].s == b"EXPLICIT":
            before, after = op.node.attr["explicit_paddings"].list.i[2 * place : 2 * place + 2]
            axis = op.moved(axis, before + size_of(axis) + after, moves.pad, before, after)
        stride, dilation, same = _stepping(op, place, dilations)
        window = (size, stride, dilation * _folded_dilation(axis), same)
        axes[place] = op.moved(axis, op.shape[place], moves.window, *window)
        if weighted and op.shape[place] > 1 and not is_followed(axes[place]):
            # Whatever it was before, it now holds positions.
            axes[place] = (Factor(op.shape[place], lost=True),)
    if op.node.op not in kinds.POOLS:
        axes[op.channel_axis] = ()
    return op.layout(axes, weighted=weighted)


def _stepping(op: Op, place: int, dilations: str) -> tuple[int, int, bool]:
    """Returns the stride and the dilation along one axis, and whether the padding is SAME."""
    attributes = op.node.attr
    stride = attributes["strides"].list.i[place]
    dilation = 1
    if dilations in attributes and attributes[dilations].list.i:
        dilation = attributes[dilations].list.i[place]
    return stride, dilation, attributes["padding"].s == b"SAME"


def _folded_dilation(axis: Axis) -> int:
    """Returns how many of an axis's cells `space_to_batch` has dealt out for each that is left."""
    return math.prod(factor.dilation for factor in axis)
