"""Each channel of a series as a trace, over the heat that they all share."""

import functools
import math
from collections.abc import Sequence

import cv2
import numpy as np

from gradserve.drawing import canvas, lettering
from gradserve.drawing.scenes import Scene
from gradserve.results import Array

# Inferno up to orange: a white trace would vanish in its yellow.
COLOURS = canvas.COLOURS[np.arange(256) * 3 // 4]
_MIN_LANE, _USUAL_LANE, _MIN_PLOT = 14, 36, 180
_AXIS_HEIGHT = 22
_MAX_NAME_WIDTH = 90
_TICK_SPACING = 80
_SUBPIXELS = 8
_THICKNESS = 1.2


def plot(scene: Scene, width: int, max_height: int, names: Sequence[str]) -> tuple[Array, str]:
    """Returns the picture, and a note on what it shows."""
    steps, room = scene.positions[0], max_height - _AXIS_HEIGHT
    values = np.empty((steps, 0)) if scene.values is None else scene.values.reshape(steps, -1)
    total = values.shape[1]
    shown = np.linspace(0, total - 1, min(total, room // _MIN_LANE)).round().astype(int)
    lanes = max(len(shown), 1)
    lane = min(max(_USUAL_LANE, _MIN_PLOT // lanes), room // lanes)
    if len(names) != total:
        names = [str(channel) if total > 1 else "" for channel in range(total)]
    labels = [lettering.shortened(names[channel], _MAX_NAME_WIDTH) for channel in shown]
    left = max(map(lettering.text_width, labels), default=0) + 14
    height, columns = lanes * lane, width - left - 8

    # A column shows the hottest of its steps, so that a narrow peak in a long series stays in sight.
    heat = _envelope(scene.heat[:, None], columns)[1]
    pixels = canvas.blank(height + _AXIS_HEIGHT, width)
    area = pixels[:height, left : left + columns]
    colours = COLOURS[scene.levels(heat[:, 0]), 0]
    if total:
        ink = _ink(*_envelope(values if len(shown) == total else values[:, shown], columns), lane)
        np.maximum(cv2.cvtColor(ink, cv2.COLOR_GRAY2BGR, dst=area), colours, out=area)
    else:
        area[:] = colours
    for number, label in enumerate(labels):
        lettering.write(
            pixels, label, left - 6 - lettering.text_width(label), number * lane + lane // 2 + 4
        )

    def column_of(step: float) -> int:
        return left + min(max(round(step / max(steps - 1, 1) * (columns - 1)), 0), columns - 1)

    for region in scene.regions:  # Bars, since an outline would hide a narrow region.
        span = slice(column_of(region.start[0] - 0.5), column_of(region.stop[0] - 0.5) + 1)
        pixels[:4, span] = pixels[height : height + 4, span] = canvas.OUTLINE
    for step in range(0, steps, _round_up(steps * _TICK_SPACING / columns)):
        x, length = column_of(step), lettering.text_width(str(step))
        pixels[height : height + 4, x] = lettering.GREY
        lettering.write(
            pixels, str(step or "step 0"), min(x - length // 2, width - length - 2), height + 17
        )
    note = "importance over time" + (", shared by all channels" if total != 1 else "")
    return pixels, note + (f" ({len(shown)} of {total} drawn)" if len(shown) < total else "")


def _round_up(interval: float) -> int:
    """To 1, 2 or 5 times a power of ten."""
    power = 10 ** max(math.floor(math.log10(interval)), 0)
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= interval)


def _envelope(values: Array, columns: int) -> tuple[Array, Array]:
    """The least and the most that a line through (step, channel) values reaches in each column of pixels."""
    edges = np.linspace(0, len(values) - 1, columns + 1)
    before, after = np.floor(edges).astype(int), np.ceil(edges).astype(int)
    part = (edges - before).astype(np.result_type(values, np.float32))[:, None]
    crossings = values.take(before, axis=0) * (1 - part) + values.take(after, axis=0) * part
    low, high = np.minimum(crossings[:-1], crossings[1:]), np.maximum(crossings[:-1], crossings[1:])
    # Each column's steps, the last repeated to make them as many. This is faster than `reduceat`.
    first, last = after[:-1], before[1:]
    within = values.take(
        np.minimum(first + np.arange((last - first).max() + 1)[:, None], last), axis=0
    )
    holds_step = (first <= last)[:, None]
    np.minimum(low, within.min(axis=0), out=low, where=holds_step)
    np.maximum(high, within.max(axis=0), out=high, where=holds_step)
    return low, high


def _ink(low: Array, high: Array, lane: int) -> Array:
    """How much of each pixel the traces cover. Each channel is scaled to fill its lane.

    A column of a trace is one run of pixels, so it is the difference of two rows of a table. That costs
    the same for any signal, and far less than drawing smooth lines.
    """
    least, most = low.min(axis=0), high.max(axis=0)
    middle, reach = least / 2 + most / 2, np.where(most > least, most - least, 1)

    def depth(values: Array, offset: float) -> Array:
        rows = (middle - values) / reach
        rows = np.where(np.isfinite(rows), rows, 0) * (lane - 4) + (lane / 2 + offset)
        return (rows * _SUBPIXELS + 0.5).astype(np.intp)

    table = _coverage(lane)
    ink = table.take(depth(low, _THICKNESS / 2), axis=0, mode="clip")
    ink -= table.take(depth(high, -_THICKNESS / 2), axis=0, mode="clip")
    return cv2.transpose(ink.reshape(len(ink), -1))


@functools.cache
def _coverage(lane: int) -> Array:
    """For each depth in a lane, how much of each of its pixels lies above that depth."""
    depths = np.arange(lane * _SUBPIXELS + 1)[:, None] / _SUBPIXELS
    return (np.clip(depths - np.arange(lane), 0, 1) * 255).astype(np.uint8)
