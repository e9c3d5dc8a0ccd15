"""What each kind of op does to an axis of a given length.

Each function takes that length first, and returns a `Move`. `cells_read` runs one backwards.
"""

import math

import numpy as np

from gradserve.results import Array
from gradserve_server.geometry.cells import ROUNDING, Move


def window(length: int, size: int, stride: int, dilation: int, same: bool) -> Move:
    """Convolution or pooling. TensorFlow's SAME padding puts the odd step at the end."""
    width = (size - 1) * dilation + 1
    if same:
        count = math.ceil(length / stride)
        padding = max((count - 1) * stride + width - length, 0)
    else:
        count = (length - width) // stride + 1
        padding = 0
    radius = (width - 1) / 2
    return Move(count, radius - padding // 2, stride, radius, dilation)


def transposed_window(
    length: int, size: int, stride: int, dilation: int, same: bool, count: int
) -> Move:
    """A transposed convolution, which undoes a convolution over its own `count` cells."""
    forward = window(count, size, stride, dilation, same)
    return Move(count, -forward.offset / stride, 1 / stride, forward.radius / stride)


def full_window(length: int, margin: int) -> Move:
    """A transposed convolution without stride or padding, which adds `margin` cells."""
    return Move(length + margin, -margin / 2, 1, margin / 2)


def whole(length: int) -> Move:
    """A reduction to one cell."""
    return window(length, length, 1, 1, same=False)


def pad(length: int, before: int, after: int) -> Move:
    """Padding on either side."""
    return Move(before + length + after, -before, 1)


def unpad(length: int, before: int, after: int) -> Move:
    """Takes off padding. Unlike a crop, it hides nothing of the input."""
    return pad(length, -before, -after)


def crop(length: int, start: int | None, stop: int | None, stride: int) -> Move:
    """A slice, as Python reads one."""
    kept = range(length)[start:stop:stride]
    return Move(len(kept), kept.start, kept.step, crops=True)


def pick(length: int, index: int) -> Move:
    """An index, which keeps one cell."""
    return Move(1, index % length, 1, crops=True)


def flip(length: int) -> Move:
    """A reversal."""
    return Move(length, length - 1, -1)


def roll(length: int, shift: int) -> Move:
    """A shift that wraps around."""
    return Move(length, -shift, 1, rolls=True)


def repeat(length: int, times: int) -> Move:
    """Upsampling by copies, which share the width of their cell."""
    return Move(length * times, 0.5 / times - 0.5, 1 / times, radius=0.5)


def resize(length: int, count: int, anchor: str, radius: float) -> Move:
    """Interpolation to `count` cells.

    `anchor` is what stays in place: the "edges", the centres of the cells at the "corners", or the
    centre of the "first" cell.
    """
    if count == length:
        return Move(count, 0, 1)
    scale = length / count
    if anchor == "corners" and min(length, count) > 1:
        scale = (length - 1) / (count - 1)
    offset = 0.0
    if anchor == "edges" or length == 1:
        offset = scale / 2 - 0.5
    return Move(count, offset, scale, radius * max(scale, 1))


def cells_read(move: Move, length: int, wanted: Array | None) -> Array:
    """Marks which of an operand's `length` cells feed the result's `wanted` ones.

    If `wanted` is None, all of the result's cells are.
    """
    indices = np.arange(move.length) if wanted is None else np.flatnonzero(wanted)
    centres = move.offset + move.scale * indices
    read = np.zeros(length, bool)
    if move.rolls:
        read[centres.astype(int) % length] = True
    elif move.crops or move.dilation > 1:
        taps = np.arange(-move.radius, move.radius + 1, move.dilation)
        places = np.rint(centres[:, None] + taps).astype(int)
        read[places[(places >= 0) & (places < length)]] = True
    else:
        read = _covered(move, length, indices, centres)
    return read


def _covered(move: Move, length: int, indices: Array, centres: Array) -> Array:
    """Marks the cells under the windows.

    Those that a stride steps over, or leaves at the end, count as read.
    """
    radius = move.radius
    if 2 * radius + 1 < move.scale:  # The windows leave gaps.
        radius = move.scale / 2
    starts = np.ceil(centres - radius - ROUNDING)
    stops = np.floor(centres + radius + ROUNDING) + 1
    if move.scale > 1:
        stops[indices == move.length - 1] = length
    opened = np.bincount(starts.clip(0, length).astype(int), minlength=length + 1)
    closed = np.bincount(stops.clip(0, length).astype(int), minlength=length + 1)
    return np.cumsum(opened - closed)[:length] > 0
