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
    axes: tuple[Axis, ...]
    """The tensor's axes without class tokens. Each factor is the batch, a position or the channels."""
    tokens: dict[int, tuple[int, int]]
    """For each token axis, how many tokens to drop from its start and its end."""
    positions: tuple[Factor, ...]
    order: tuple[int, ...]
    """The places, among all factors, of the batch, then the positions, then the channels."""
    channels: int
    open_sources: frozenset[Source]
    covered_axes: tuple[int, ...] = ()
    """The input's axes that a resized map has: those of `positions`, and any that were pooled away."""

    @property
    def sources(self) -> list[Source]:
        """The input axis of each position axis. Empty if the positions cannot be laid over an input."""
        return [factor.source for factor in self.positions if factor.source]

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (
            *(None if self._is_open(factor) else factor.size for factor in self.positions),
            self.channels,
        )

    def view(self, tensors: Sequence[tf.Tensor], batch: tf.Tensor | int) -> tf.Tensor:
        """Returns (batch, *positions, channel). Several tensors are the frames of one."""
        tensor = tf.cast(tensors[0] if len(tensors) == 1 else tf.stack(tensors), tf.float32)
        tensor = (
            tf.ensure_shape(tensor, [None] * len(self.axes))
            if tensor.shape.rank is None
            else tensor
        )
        for place, (leading, trailing) in self.tokens.items():
            tensor = tensor[(slice(None),) * place + (slice(leading, -trailing or None),)]
        sizes = []
        for axis, size in zip(self.axes, shape_of(tensor), strict=True):
            sizes += [size] if len(axis) == 1 else [self._size(factor, batch) for factor in axis]
        if any(len(axis) != 1 for axis in self.axes) or len(sizes) < len(self.order):
            tensor = tf.reshape(tensor, sizes + [1] * (len(self.order) - len(sizes)))
        if list(self.order) != sorted(self.order):
            tensor = tf.transpose(tensor, self.order)
        return tensor

    def _size(self, factor: Factor, batch: tf.Tensor | int) -> tf.Tensor | int:
        if factor.source == BATCH:
            return batch
        return -1 if factor.source in self.open_sources else factor.size

    def _is_open(self, factor: Factor) -> bool:
        return factor.source in self.open_sources if factor.source else bool(self.open_sources)


def grid_of(
    layouts: Sequence[Layout], positions: Collection[Source], open_sources: frozenset[Source]
) -> Grid | None:
    """None unless the tensor, or the frames, make a feature map with more than one position.

    `positions` are the sources that are not channels.
    """
    axes = list(layouts[0].axes)
    if len(layouts) > 1:
        frames = [layout.frame for layout in layouts if layout.frame]
        if len(frames) != len(layouts) or [at for _, at in frames] != list(
            range(frames[0][0].size)
        ):
            return None
        axes.insert(0, (frames[0][0],))
    grid = _aligned(axes, positions, open_sources) or _unaligned(axes, open_sources)
    if grid is None or math.prod(factor.size for factor in grid.positions) <= 1:
        return None
    inputs = {place for place, _ in grid.sources}
    covered = {
        axis for place, axis in (*grid.sources, *layouts[0].filtered_along) if place in inputs
    }
    return replace(grid, covered_axes=tuple(sorted(covered)))


def _aligned(
    axes: list[Axis], positions: Collection[Source], open_sources: frozenset[Source]
) -> Grid | None:
    tokens = {}
    for place, axis in enumerate(axes):
        if len(axis) == 1 and axis[0].patches and axis[0].patches[0].source in positions:
            (factor,) = axis
            tokens[place] = (
                factor.leading_tokens,
                factor.size - factor.leading_tokens - size_of(factor.patches),
            )
            axes = [*axes[:place], factor.patches, *axes[place + 1 :]]

    def known(factor: Factor) -> bool:
        return factor.source == BATCH or factor.source in positions

    # The channels are the last axis that stands for no position or, failing that, the last that is mixed.
    candidates = [
        (not known(axis[0]), not axis[0].lost, size_of(axis) > 1, place)
        for place, axis in enumerate(axes)
        if not all(map(known, axis))
    ]
    channel = max(candidates)[-1] if candidates else None
    kept: list[Axis] = []
    for place, axis in enumerate(axes):
        if place == channel:
            kept.append((Factor(size_of(axis)),))
        elif all(map(known, axis)):
            kept.append(axis)
        elif size_of(axis) == 1:
            kept.append(())
        elif known(axis[0]) and (upsampled := as_positions(axis)):
            kept.append((upsampled,))
        else:
            return None
    sources = [factor.source for axis in kept for factor in axis if factor.source]
    inputs = {source[0] for source in sources if source != BATCH}
    unknown_sizes = sum(
        factor.source in open_sources for axis in kept if len(axis) > 1 for factor in axis
    )
    in_blocks = any(factor.within or factor.dilation > 1 for axis in kept for factor in axis)
    if in_blocks or len(set(sources)) < len(sources) or len(inputs) != 1 or unknown_sizes > 1:
        return None
    return _sorted(kept, tokens, open_sources)


def _unaligned(axes: list[Axis], open_sources: frozenset[Source]) -> Grid | None:
    """Behind a Fourier transform, say. Keras's default is all there is to go by: channels last."""
    sources = [[factor.source for factor in axis] for axis in axes]
    if len(axes) < 3 or sources[0] != [BATCH] or any(sources[-1]):
        return None
    return _sorted([axes[0], *((Factor(size_of(axis)),) for axis in axes[1:])], {}, open_sources)


def _sorted(
    axes: list[Axis], tokens: dict[int, tuple[int, int]], open_sources: frozenset[Source]
) -> Grid:
    sources = [factor.source for axis in axes for factor in axis]
    # A batch of one, or a single channel, may have no axis of its own: it is given one of size 1.
    missing = [Factor(1, source) for source in (BATCH, None) if source not in sources]
    factors = [*(factor for axis in axes for factor in axis), *missing]
    order = sorted(range(len(factors)), key=lambda at: factors[at].source or (math.inf, at))
    _, *positions, channels = (factors[at] for at in order)
    return Grid(tuple(axes), tokens, tuple(positions), tuple(order), channels.size, open_sources)
