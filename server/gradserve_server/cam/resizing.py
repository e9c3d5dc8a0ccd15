"""Brings a map from its layer's resolution to its input's."""

from collections.abc import Sequence

import cv2
import numpy as np
import scipy.ndimage

from gradserve.results import Array


def resize(heatmap: Array, size: tuple[int, ...]) -> Array:
    """Linear along every axis: ends aligned for a series, half-pixel centres for anything else."""
    if heatmap.shape == size:
        return heatmap
    if len(size) == 1:
        steps = np.arange(size[0]) * ((len(heatmap) - 1) / max(size[0] - 1, 1))
        return np.interp(steps, np.arange(len(heatmap)), heatmap).astype(np.float32)
    if len(size) == 2:
        return cv2.resize(heatmap, size[::-1], interpolation=cv2.INTER_LINEAR)
    return scipy.ndimage.zoom(heatmap, np.divide(size, heatmap.shape), order=1, mode="nearest", grid_mode=True)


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
