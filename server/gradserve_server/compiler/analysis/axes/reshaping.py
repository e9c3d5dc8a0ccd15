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


def transpose(op: Op) -> Layout:
    axes = op.axes
    return op.layout([axes[place] for place in op.observed(1)])


def reshape(op: Op) -> Layout:
    """Deals the factors out to the new axes in order, splitting one where an axis ends inside it."""
    pending = [factor for axis in op.axes for factor in axis]
    axes: list[Axis] = []
    for size in op.shape:
        axis = [pending.pop(0)] if size == 1 and pending and pending[0].size == 1 else []
        while size_of(tuple(axis)) < size:
            wanted = size // size_of(tuple(axis))
            factor = pending.pop(0)
            if factor.size > wanted and factor.size % wanted == 0 and not factor.patches:
                factor, inner = _split(factor, wanted)
                pending.insert(0, inner)
            elif wanted % factor.size:
                return op.unknown()
            if factor.size > 1:
                axis.append(factor)
        axes.append(_merged(axis))
    has_batch = any(factor.source == BATCH for axis in axes for factor in axis)
    if not has_batch and axes[:1] == [
        (Factor(op.walk.seen.batch, lost=True),)
    ]:  # As after a flat gather.
        axes[0] = (Factor(op.walk.seen.batch, BATCH),)
    return replace(op.layout(axes), axes=tuple(axes))


def expand(op: Op) -> Layout:
    axes = op.axes
    axes.insert(op.named_axes(1, len(op.shape))[0], ())
    return op.layout(axes)


def squeeze(op: Op) -> Layout:
    """Unlike a reshape, a squeeze says which axes of size 1 go."""
    named = op.node.attr["squeeze_dims"].list.i
    return _without(op, named) if named else reshape(op)


def reduce(op: Op) -> Layout:
    axes = op.axes
    places = op.named_axes(1, len(axes))
    if len(op.shape) < len(axes):
        return _without(op, places)
    for place in places:
        axes[place] = op.moved(axes[place], 1, moves.whole)
    return op.layout(axes)


def tile(op: Op) -> Layout:
    """Tile and BroadcastTo. Copies of one element are like channels, but copies of a run of cells are lost."""
    axes: list[Axis] = [()] * (len(op.shape) - len(op.axes))
    for axis, size in zip(op.axes, op.shape[len(axes) :], strict=True):
        is_copied = size_of(axis) == 1 < size and not any(factor.source == BATCH for factor in axis)
        axes.append(() if is_copied else axis)
    return op.layout(axes)


def _without(op: Op, places: Sequence[int]) -> Layout:
    dropped = {place % len(op.axes) for place in places}
    return op.layout([axis for place, axis in enumerate(op.axes) if place not in dropped])


def _split(factor: Factor, count: int) -> tuple[Factor, Factor]:
    """Cuts a factor into `count` blocks. Returns the factor that counts the blocks, and the one within each."""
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
        inner = merged[0] if merged and merged[0].source == factor.source else None
        if inner is None or inner.patches or factor.patches:
            merged.insert(0, factor)
        elif factor.blocks and factor.blocks == inner.within:
            merged[0] = factor.blocks.of
        else:
            (merged[0],) = unfollowed(
                (factor,) if factor.source else (factor, inner), factor.size * inner.size
            )
    return tuple(merged)
