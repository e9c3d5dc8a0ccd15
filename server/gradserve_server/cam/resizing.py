"""Brings a map from its layer's resolution to its input's."""

import functools
from collections.abc import Sequence

import cv2
import numpy as np

from gradserve.results import Array

_LONGEST_KEPT = 2**14


def resize(heatmap: Array, size: tuple[int, ...]) -> Array:
    """Linear along every axis: ends aligned for a series, half-pixel centres for anything else."""
    if heatmap.shape == size:
        return heatmap
    if len(size) == 1:
        steps = _kept_steps if size[0] <= _LONGEST_KEPT else _steps
        return np.interp(*steps(len(heatmap), size[0]), heatmap).astype(np.float32)
    if len(size) == 2:
        return cv2.resize(heatmap, size[::-1], interpolation=cv2.INTER_LINEAR)
    slices = np.stack([resize(one, size[1:]) for one in heatmap])
    return resize(slices.reshape(len(slices), -1), (size[0], slices[0].size)).reshape(size)


def _steps(own: int, wanted: int) -> tuple[Array, Array]:
    return np.linspace(0, own - 1, wanted), np.arange(own, dtype=np.float64)


_kept_steps = functools.lru_cache(64)(_steps)


def resize_into(heatmap: Array, size: tuple[int, ...], spans: Sequence[tuple[float, float]]) -> Array:
    """Resizes a map that covers a span of each axis, where (0, 1) is all of it. What is not covered is zero."""
    if all(span == (0, 1) for span in spans):
        return resize(heatmap, size)
    starts = [round(start * length) for (start, _), length in zip(spans, size, strict=True)]
    stops = [max(round(stop * length), start + 1) for (_, stop), length, start in zip(spans, size, starts, strict=True)]
    covered = resize(heatmap, tuple(np.subtract(stops, starts).tolist()))
    margins = [(max(start, 0), max(length - stop, 0)) for start, stop, length in zip(starts, stops, size, strict=True)]
    inside = tuple(slice(max(-start, 0), max(-start, 0) + length) for start, length in zip(starts, size, strict=True))
    return np.pad(covered, margins)[inside]
