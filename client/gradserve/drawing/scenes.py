"""Lines a map up with its sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gradserve import images
from gradserve.errors import InvalidArgument
from gradserve.results import Array, Box, Map, Region
from gradserve.samples import Sample, as_array

_VOLUME_SIDE = 128


@dataclass(frozen=True, slots=True)
class Scene:
    heat: Array
    """At any resolution, with one axis for each position axis of `values`."""
    peak: float
    values: Array | None = None
    """The sample's positions, then its channels. None if the heat stands alone."""
    regions: tuple[Region, ...] = ()
    box: Box | None = None
    """The part of an image that the heat covers, if not all."""
    is_photo: bool = False
    reduction: int = 1
    """How many pixels of `box` and `regions` make one of `values`."""

    @property
    def positions(self) -> tuple[int, ...]:
        return self.heat.shape if self.values is None else self.values.shape[: self.heat.ndim]

    def levels(self, heat: Array) -> Array:
        """Part of the heat, from 0 to 255 at the peak."""
        return (
            (heat / self.peak * 255 + 0.5).astype(np.uint8)
            if self.peak
            else np.zeros(heat.shape, np.uint8)
        )


def compose(one: Map, sample: Sample | None, box: Box | None, side: int) -> Scene:
    """`side` is as many pixels of a photo as can be shown."""
    if one.heatmap is None:
        raise InvalidArgument(
            "There is no heatmap to draw. Ask for the format 'float32' or 'uint8'."
        )
    heat, axes = np.atleast_1d(one.heatmap), one.axes
    if axes and heat.ndim > len(axes):  # Tiled along the channels.
        heat = heat[tuple(slice(None) if axis in axes else 0 for axis in range(heat.ndim))]
    peak = float(heat.max())
    if isinstance(sample, Mapping):
        sample = sample.get(one.input, sample.get(""))
    if sample is None or heat.ndim != len(axes):
        # Regions are in the sample's coordinates unless the map has no place on it.
        return Scene(heat, peak, regions=() if axes else one.regions)
    if one.spans:
        heat = _over_whole_axes(heat, one.spans, side)
    if isinstance(sample, bytes | bytearray):
        if heat.ndim != 2:
            return Scene(heat, peak)
        pixels, reduction = images.preview(bytes(sample), side)
        return Scene(heat, peak, pixels, one.regions, box, True, reduction)
    values = _positions_first(as_array(sample), axes, heat.shape)
    is_whole = bool(one.spans) or values.shape[: heat.ndim] == heat.shape
    return Scene(heat, peak, values, one.regions, None if is_whole else box)


def _over_whole_axes(heat: Array, spans: tuple[tuple[float, float], ...], side: int) -> Array:
    """Spreads a layer's cells over their span of each axis, and leaves the rest cold."""
    for axis, (start, stop) in enumerate(spans):
        cells = heat.shape[axis]
        if math.isclose(start, 0, abs_tol=1e-6) and math.isclose(stop, 1, abs_tol=1e-6):
            continue
        length = max(round(cells / (stop - start)), side if heat.ndim < 3 else _VOLUME_SIDE)
        places = ((np.arange(length) + 0.5) / length - start) / (stop - start) * cells - 0.5
        before = np.floor(places).astype(int)
        column = (-1,) + (1,) * (heat.ndim - axis - 1)
        weight = (places - before).astype(np.float32).reshape(column)
        inside = ((places > -0.5) & (places < cells - 0.5)).reshape(column)
        spread = (
            heat.take(before, axis, mode="clip") * (1 - weight)
            + heat.take(before + 1, axis, mode="clip") * weight
        )
        heat = spread * inside
    return heat


def _positions_first(array: Array, axes: tuple[int, ...], heat_shape: tuple[int, ...]) -> Array:
    """The server takes a batch of one, and a sample without its lone channel axis, so both may come here."""
    readings = []
    for sample in [array, array[0]] if array.shape[:1] == (1,) else [array]:
        if sample.ndim == axes[-1] >= len(axes):
            sample = np.expand_dims(sample, max(set(range(axes[-1])) - set(axes)))
        if sample.ndim > max(axes) and sample.size:
            readings.append(np.moveaxis(sample, axes, range(len(axes))))
    if not readings:
        raise InvalidArgument(
            f"The map lies over axes {axes}, but the sample has shape {array.shape}."
        )
    return max(
        readings,
        key=lambda one: (one.shape[: len(axes)] == heat_shape, math.prod(one.shape[: len(axes)])),
    )
