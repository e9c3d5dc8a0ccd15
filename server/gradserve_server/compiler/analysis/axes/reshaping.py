"""Rules for ops that regroup, reorder, add or remove whole axes."""

from collections.abc import Sequence
from dataclasses import replace

from gradserve_server.compiler.analysis.axes.op import Op
from gradserve_server.compiler.analysis.layouts import (
    BATCH,
    Axis,
    Block,
    Factor,
    Layout,
    size_of,
    unfollowed,
)
from gradserve_server.geometry import moves
from gradserve_server.geometry.formulas import UnknownPlace


def transpose(op: Op) -> Layout:
    """Reorders the axes."""
    axes = op.axes
    return op.layout([axes[place] for place in op.observed(1)])


def reshape(op: Op) -> Layout:
    """Deals the factors out to the new axes in order, splitting any that an axis ends inside."""
    pending = [factor for axis in op.axes for factor in axis]
    axes = [_merged(_take(pending, size)) for size in op.shape]
    batch = op.walk.seen.batch
    has_batch = any(factor.source == BATCH for axis in axes for factor in axis)
    if not has_batch and axes and axes[0] == (Factor(batch, lost=True),):
        axes[0] = (Factor(batch, BATCH),)  # A flat gather loses the batch, and this restores it.
    return replace(op.layout(axes), axes=tuple(axes))


def _take(pending: list[Factor], size: int) -> list[Factor]:
    """Removes from the front of `pending` the factors that make an axis of `size`."""
    if size == 1 and pending and pending[0].size == 1:
        return [pending.pop(0)]
    taken: list[Factor] = []
    filled = 1
    while filled < size:
        wanted = size // filled
        factor = pending.pop(0)
        if factor.size > wanted and factor.size % wanted == 0 and not factor.patches:
            factor, inner = _split(factor, wanted)
            pending.insert(0, inner)
        elif wanted % factor.size:
            raise UnknownPlace
        if factor.size > 1:
            taken.append(factor)
            filled *= factor.size
    return taken


def expand(op: Op) -> Layout:
    """Inserts an axis of size 1."""
    axes = op.axes
    axes.insert(op.named_axes(1, len(op.shape))[0], ())
    return op.layout(axes)


def squeeze(op: Op) -> Layout:
    """Drops the axes of size 1 that the op names. If it names none, it is a reshape."""
    named = op.node.attr["squeeze_dims"].list.i
    return _without(op, named) if named else reshape(op)


def reduce(op: Op) -> Layout:
    """Drops the reduced axes, or leaves one cell at the middle of each if the op keeps them."""
    axes = op.axes
    places = op.named_axes(1, len(axes))
    if len(op.shape) < len(axes):
        return _without(op, places)
    for place in places:
        axes[place] = op.moved(axes[place], 1, moves.whole)
    return op.layout(axes)


def tile(op: Op) -> Layout:
    """Follows Tile and BroadcastTo.

    Copies of one element are like channels, but copies of a run of cells are lost.
    """
    axes: list[Axis] = [()] * (len(op.shape) - len(op.axes))
    for axis, size in zip(op.axes, op.shape[len(axes) :], strict=True):
        is_batch = any(factor.source == BATCH for factor in axis)
        is_copied = size_of(axis) == 1 and size > 1 and not is_batch
        axes.append(() if is_copied else axis)
    return op.layout(axes)


def _without(op: Op, places: Sequence[int]) -> Layout:
    """Returns the operand's layout without the axes at `places`."""
    dropped = {place % len(op.axes) for place in places}
    return op.layout([axis for place, axis in enumerate(op.axes) if place not in dropped])


def _split(factor: Factor, count: int) -> tuple[Factor, Factor]:
    """Cuts a factor into `count` blocks.

    Returns the factor that counts the blocks, and the one that counts within each.
    """
    if factor.source is None:
        return replace(factor, size=count), replace(factor, size=factor.size // count)
    block = Block(factor, factor.size // count)
    outer = replace(factor, size=count)
    if factor.cells:
        outer = factor.moved(count, moves.window, block.size, block.size, 1, False)
    return replace(outer, blocks=block), Factor(block.size, factor.source, within=block)


def _merged(factors: list[Factor]) -> Axis:
    """Undoes splits. Two factors of one source that are no such pair have been shuffled."""
    merged: list[Factor] = []
    for factor in reversed(factors):
        if not merged or not _can_merge(factor, merged[0]):
            merged.insert(0, factor)
        elif factor.blocks and factor.blocks == merged[0].within:
            merged[0] = factor.blocks.of
        else:
            inner = merged[0]
            shuffled = (factor,) if factor.source else (factor, inner)
            (merged[0],) = unfollowed(shuffled, factor.size * inner.size)
    return tuple(merged)


def _can_merge(outer: Factor, inner: Factor) -> bool:
    return outer.source == inner.source and not outer.patches and not inner.patches
