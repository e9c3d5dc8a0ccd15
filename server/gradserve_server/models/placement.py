"""Lays a layer's map over what the caller sent."""

import math
from collections.abc import Sequence

import numpy as np

from gradserve import Options
from gradserve.results import Array
from gradserve_server.cam.resizing import resize, resize_into
from gradserve_server.models.inputs import Input, Prepared
from gradserve_server.models.layers import Layer
from gradserve_server.models.layouts import WHOLE, Span


class Placement:
    def __init__(self, layer: Layer, inputs: Sequence[Input]) -> None:
        assert layer.grid
        self._grid, self.layer = layer.grid, layer.name
        sources = layer.grid.sources
        self._place = sources[0][0] if sources else 0
        self._axes = layer.grid.covered_axes
        self._input = inputs[self._place]
        self.input = self._input.name
        self._own_axes = [axis for _, axis in sources]
        self._positions_per_value = math.prod(one.size for one in self._grid.positions) / math.prod(
            self._input.trial_shape
        )
        self._covers_all = all(factor.span == WHOLE for factor in self._grid.positions)

    def axes(self, sample: Sequence[Prepared]) -> tuple[int, ...]:
        return self._axes if self.is_aligned(sample) else ()

    def is_aligned(self, sample: Sequence[Prepared]) -> bool:
        """Where a model crops or pads an axis of any size, the result is known only for the size that was tried."""
        return bool(self._axes) and (self._covers_all or self.sent(sample).array.shape == self._input.trial_shape)

    def sent(self, sample: Sequence[Prepared]) -> Prepared:
        """The input that the map lies over."""
        return sample[self._place]

    def elements(self, sample: Sequence[Prepared], options: Options) -> int:
        """About how many values one map will have."""
        shape = sample[self._place].shape
        positions = math.prod(shape[axis] for axis in self._axes)
        channels = math.prod(shape) // positions if options.tile_channels else 1
        return channels * (positions if options.resize else self.own_elements(sample))

    def own_elements(self, sample: Sequence[Prepared]) -> int:
        """About how many positions the layer will have."""
        return math.ceil(self._positions_per_value * self.sent(sample).array.size)

    def place(self, heatmap: Array, sample: Sequence[Prepared], options: Options, max_elements: int | None) -> Array:
        sent = sample[self._place]
        tiled = options.tile_channels and self._axes
        channels = math.prod(size for axis, size in enumerate(sent.shape) if axis not in self._axes) if tiled else 1
        if options.resize or channels > 1:  # An axis that the layer has pooled away is covered evenly.
            sizes = dict(zip(self._own_axes, heatmap.shape, strict=True))
            heatmap = heatmap.reshape([sizes.get(axis, 1) for axis in self._axes])
        size = tuple(sent.shape[axis] for axis in self._axes) if options.resize else heatmap.shape
        if max_elements and (excess := math.prod(size) * channels / max_elements) > 1:
            size = tuple(max(int(length / excess ** (1 / len(size))), 1) for length in size)
        heatmap = resize_into(heatmap, size, self._spans(sent)) if options.resize else resize(heatmap, size)
        if channels == 1:
            return heatmap
        others = [axis for axis in range(len(sent.shape)) if axis not in self._axes]
        return np.tile(
            np.expand_dims(heatmap, others), [length if axis in others else 1 for axis, length in enumerate(sent.shape)]
        )

    def _spans(self, sent: Prepared) -> list[Span]:
        """The part of each axis that the layer covers, after the preprocessing's crop and the model's own."""
        inner = {factor.source[1]: factor.span for factor in self._grid.positions if factor.source}
        spans = [inner.get(axis, WHOLE) for axis in self._axes]
        if sent.encoded or (box := sent.box) is None or self._axes != self._input.position_axes:
            return spans
        windows = zip(spans, (box.y, box.x), (box.height, box.width), self._axes, strict=True)
        return [
            ((start + low * length) / sent.shape[axis], (start + high * length) / sent.shape[axis])
            for (low, high), start, length, axis in windows
        ]
