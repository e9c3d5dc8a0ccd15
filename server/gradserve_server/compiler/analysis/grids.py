"""Views a layer's tensor as (batch, position, channel), with its axes in the input's order."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from gradserve_server.compiler.analysis.layouts import (
    BATCH,
    Axis,
    Factor,
    Layout,
    Source,
    as_positions,
    size_of,
)
from gradserve_server.compiler.graph.ops import shape_of


@dataclass(frozen=True)
class Grid:
    """How to read a layer's tensor as a feature map."""

    axes: tuple[Axis, ...]
    """The tensor's axes without class tokens. A factor is the batch, a position or the channels."""
    tokens: dict[int, tuple[int, int]]
    """For each token axis, how many tokens to drop from its start and its end."""
    positions: tuple[Factor, ...]
    order: tuple[int, ...]
    """The places, among all factors, of the batch, then the positions, then the channels."""
    channels: int
    open_sources: frozenset[Source]
    covered_axes: tuple[int, ...] = ()
    """The input's axes that a resized map has: those of `positions`, and any pooled away."""

    @property
    def sources(self) -> list[Source]:
        """The input axis of each position axis. Empty if the map cannot be laid over an input."""
        return [factor.source for factor in self.positions if factor.source]

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The sizes of the positions and then of the channels, with None for an open size."""
        sizes = [None if self._is_open(factor) else factor.size for factor in self.positions]
        return (*sizes, self.channels)

    def view(self, tensors: Sequence[tf.Tensor], batch: tf.Tensor | int) -> tf.Tensor:
        """Returns (batch, *positions, channel). Several tensors are the frames of one."""
        tensor = tensors[0] if len(tensors) == 1 else tf.stack(tensors)
        tensor = tf.cast(tensor, tf.float32)
        if tensor.shape.rank is None:
            tensor = tf.ensure_shape(tensor, [None] * len(self.axes))
        for place, (leading, trailing) in self.tokens.items():
            earlier_axes = (slice(None),) * place
            patches = slice(leading, -trailing or None)
            tensor = tensor[(*earlier_axes, patches)]
        tensor = self._with_an_axis_per_factor(tensor, batch)
        if list(self.order) != sorted(self.order):
            tensor = tf.transpose(tensor, self.order)
        return tensor

    def _with_an_axis_per_factor(self, tensor: tf.Tensor, batch: tf.Tensor | int) -> tf.Tensor:
        sizes = []
        for axis, size in zip(self.axes, shape_of(tensor), strict=True):
            if len(axis) == 1:
                sizes.append(size)
            else:
                sizes += [self._size(factor, batch) for factor in axis]
        missing = len(self.order) - len(sizes)
        if missing or any(len(axis) != 1 for axis in self.axes):
            return tf.reshape(tensor, sizes + [1] * missing)
        return tensor

    def _size(self, factor: Factor, batch: tf.Tensor | int) -> tf.Tensor | int:
        """Returns a factor's size as `tf.reshape` takes it."""
        if factor.source == BATCH:
            return batch
        if factor.source in self.open_sources:
            return -1
        return factor.size

    def _is_open(self, factor: Factor) -> bool:
        """Whether a factor's size may differ between requests."""
        if factor.source:
            return factor.source in self.open_sources
        return bool(self.open_sources)


def grid_of(
    layouts: Sequence[Layout], positions: Collection[Source], open_sources: frozenset[Source]
) -> Grid | None:
    """Returns the grid of a tensor, or of its frames, if that has more than one position.

    `positions` are the sources that are not channels.
    """
    axes = list(layouts[0].axes)
    if len(layouts) > 1:
        frames = _frame_axis(layouts)
        if frames is None:
            return None
        axes.insert(0, frames)
    grid = _placed(axes, positions, open_sources) or _unplaced(axes, open_sources)
    if grid is None or size_of(grid.positions) <= 1:
        return None
    inputs = {place for place, _ in grid.sources}
    sources = (*grid.sources, *layouts[0].filtered_along)
    covered = {axis for place, axis in sources if place in inputs}
    return replace(grid, covered_axes=tuple(sorted(covered)))


def _frame_axis(layouts: Sequence[Layout]) -> Axis | None:
    """Returns the axis that stacking the tensors makes, if they are all of its frames in order."""
    frames = [layout.frame for layout in layouts if layout.frame]
    if len(frames) != len(layouts):
        return None
    factor, _ = frames[0]
    if [index for _, index in frames] != list(range(factor.size)):
        return None
    return (factor,)


def _placed(
    axes: list[Axis], positions: Collection[Source], open_sources: frozenset[Source]
) -> Grid | None:
    """Returns a grid that can be laid over an input, if every position is known."""
    axes, tokens = _without_tokens(axes, positions)
    known = {BATCH, *positions}
    channel_axis = _channel_axis(axes, known)
    kept: list[Axis] = []
    for place, axis in enumerate(axes):
        if place == channel_axis:
            kept.append((Factor(size_of(axis)),))
        elif all(factor.source in known for factor in axis):
            kept.append(axis)
        elif size_of(axis) == 1:
            kept.append(())
        else:
            upsampled = as_positions(axis)
            if upsampled is None or axis[0].source not in known:
                return None
            kept.append((upsampled,))
    if not _lies_over_one_input(kept, open_sources):
        return None
    return _in_input_order(kept, tokens, open_sources)


def _without_tokens(
    axes: list[Axis], positions: Collection[Source]
) -> tuple[list[Axis], dict[int, tuple[int, int]]]:
    """Puts patches in place of each token axis. Also returns what `Grid.tokens` holds."""
    axes = list(axes)
    tokens = {}
    for place, axis in enumerate(axes):
        if len(axis) == 1 and axis[0].patches and axis[0].patches[0].source in positions:
            (factor,) = axis
            trailing = factor.size - factor.leading_tokens - size_of(factor.patches)
            tokens[place] = (factor.leading_tokens, trailing)
            axes[place] = factor.patches
    return axes, tokens


def _channel_axis(axes: list[Axis], known: set[Source]) -> int | None:
    """Finds the last axis that stands for no position or, failing that, the last mixed one."""

    def likelihood(place: int) -> tuple[bool, bool, bool, int]:
        axis = axes[place]
        return axis[0].source not in known, not axis[0].lost, size_of(axis) > 1, place

    candidates = [
        place
        for place, axis in enumerate(axes)
        if any(factor.source not in known for factor in axis)
    ]
    return max(candidates, key=likelihood, default=None)


def _lies_over_one_input(axes: list[Axis], open_sources: frozenset[Source]) -> bool:
    """Whether the axes run along one input's, once each, and one reshape can part them."""
    factors = [factor for axis in axes for factor in axis]
    if any(factor.within or factor.dilation > 1 for factor in factors):
        return False
    sources = [factor.source for factor in factors if factor.source]
    inputs = {source[0] for source in sources if source != BATCH}
    if len(set(sources)) < len(sources) or len(inputs) != 1:
        return False
    merged = [factor for axis in axes if len(axis) > 1 for factor in axis]
    unknown_sizes = sum(factor.source in open_sources for factor in merged)
    return unknown_sizes <= 1


def _unplaced(axes: list[Axis], open_sources: frozenset[Source]) -> Grid | None:
    """Returns a grid that cannot be laid over an input, as behind a Fourier transform.

    Keras's default is all that there is to go by: channels last.
    """
    if len(axes) < 3:
        return None
    starts_with_batch = [factor.source for factor in axes[0]] == [BATCH]
    if not starts_with_batch or any(factor.source for factor in axes[-1]):
        return None
    others: list[Axis] = [(Factor(size_of(axis)),) for axis in axes[1:]]
    return _in_input_order([axes[0], *others], {}, open_sources)


def _in_input_order(
    axes: list[Axis], tokens: dict[int, tuple[int, int]], open_sources: frozenset[Source]
) -> Grid:
    """Makes the grid: the batch first, then positions in the input's order, then channels."""
    factors = [factor for axis in axes for factor in axis]
    sources = [factor.source for factor in factors]
    # A batch of one, or a single channel, may have no axis of its own: it is given one of size 1.
    factors += [Factor(1, source) for source in (BATCH, None) if source not in sources]
    order = sorted(
        range(len(factors)), key=lambda place: factors[place].source or (math.inf, place)
    )
    _, *positions, channels = (factors[place] for place in order)
    return Grid(tuple(axes), tokens, tuple(positions), tuple(order), channels.size, open_sources)
