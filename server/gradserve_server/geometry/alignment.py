"""Brings a map from its layer's cells to the steps of the input, one axis at a time."""

from typing import NamedTuple

import numpy as np

from gradserve.results import Array
from gradserve_server.geometry.cells import ROUNDING, Cells

ALIGNMENTS = ("field", "stretch", "ends")


class Taps(NamedTuple):
    """For each step along one axis, the cell on either side of it, and the weight of each."""

    before: Array
    after: Array
    before_weight: Array
    after_weight: Array

    def apply(self, heatmap: Array, axis: int) -> Array:
        """Interpolates a map along one axis, from cells to steps."""
        column = (-1,) + (1,) * (heatmap.ndim - axis - 1)
        result = heatmap.take(self.before, axis)
        result *= self.before_weight.reshape(column)
        rest = heatmap.take(self.after, axis)
        rest *= self.after_weight.reshape(column)
        result += rest
        return result


def centres(cells: Cells, align: str) -> tuple[Array, float]:
    """Returns where an alignment draws the cells, in the input's order, and how far apart."""
    if align == "field" and cells.length > 1:
        return np.sort(cells.centres()), abs(cells.spacing)
    if align == "ends" and cells.length > 1:
        places, step = np.linspace(cells.low + 0.5, cells.high - 0.5, cells.length, retstep=True)
        return places, float(step)
    spacing = (cells.high - cells.low) / cells.length
    return cells.low + spacing * (np.arange(cells.length) + 0.5), spacing


def can_stretch(cells: Cells) -> bool:
    """Whether stretching leaves every cell within half a cell of its centre."""
    true, spacing = centres(cells, "field")
    stretched, _ = centres(cells, "stretch")
    return bool(np.abs(stretched - true).max() <= spacing / 2 + ROUNDING)


def taps(cells: Cells, align: str, steps: Array, reached: Array | None) -> Taps:
    """Works out how to interpolate from cells to `steps`, the places to give a value.

    `reached` is false for the cells that cannot reach the score.
    """
    places, spacing = centres(cells, align)
    following = np.searchsorted(places, steps)
    before = np.maximum(following - 1, 0)
    after = np.minimum(following, cells.length - 1)
    # Distances are in cells. Beyond the outermost, there is no neighbour on one side.
    cell_width = spacing or 1
    to_before = np.where(following > 0, (steps - places[before]) / cell_width, np.inf)
    to_after = np.where(following < cells.length, (places[after] - steps) / cell_width, np.inf)

    is_between = to_before + to_after < 1 + ROUNDING
    linear = [to_after, to_before]
    faded = [_fading(to_before), _fading(to_after)]
    weights = np.where(is_between, linear, faded)
    total = weights.sum(axis=0)
    weights /= np.where(is_between | (total > 1), total, 1)

    is_uncropped = (steps > cells.low) & (steps <= cells.high)
    weights *= is_uncropped
    if reached is not None:
        nearest = np.where(to_before < to_after, before, after)
        weights *= reached[nearest]
    return Taps(before, after, *weights.astype(np.float32))


def _fading(distance: Array) -> Array:
    """Returns the weight of a cell that has no neighbour, at a distance in cells.

    It holds its value for half a cell, and fades out over the next whole one.
    """
    return np.clip(1.5 - distance, 0, 1)
