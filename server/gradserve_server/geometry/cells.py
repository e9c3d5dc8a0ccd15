"""The cells along one axis of a tensor, and where each lies on the input.

Places are in steps of the input: 0 is the centre of its first step, and -0.5 is its edge.
"""

import math
from typing import NamedTuple

import numpy as np

from gradserve.results import Array
from gradserve_server.geometry.formulas import SampleShapes, UnknownPlace

ROUNDING = 1e-6


class Wrap(NamedTuple):
    """What a roll leaves behind: places past one end of a stretch lie at its other end."""

    start: float
    period: float
    shift: float
    """How far the rolled cells now begin from `start`."""


class Cells(NamedTuple):
    """Evenly spaced cells. Cell `i` is centred on `first + i * spacing`."""

    length: int
    first: float
    spacing: float
    """Negative after a flip."""
    field: float
    """How many steps of the input one cell sees."""
    low: float
    high: float
    """The edges of the part of the input that no crop has removed."""
    wrap: Wrap | None = None

    @classmethod
    def of_length(cls, length: int) -> "Cells":
        """Returns an input's own steps, as cells."""
        return cls(length, first=0, spacing=1, field=1, low=-0.5, high=length - 0.5)

    def centres(self) -> Array:
        """Returns the place of each cell, in the tensor's order."""
        centres = self.first + self.spacing * np.arange(self.length)
        if self.wrap is None:
            return centres
        start, period, shift = self.wrap
        # A cell in padding that was added after the roll would be taken for one at the far end.
        distances = np.abs(centres - (start + shift + period / 2))
        if distances.max() > period / 2:
            raise UnknownPlace
        return start + (centres - start) % period


class Move(NamedTuple):
    """What one op does to an axis.

    The result's cell `i` is centred on the operand's cell `offset + i * scale`.
    """

    length: int
    offset: float
    scale: float
    radius: float = 0
    """How many of the operand's cells it reads on either side of that."""
    dilation: int = 1
    crops: bool = False
    """Whether the cells that it does not read are meant to be dropped."""
    rolls: bool = False


def of_input(shapes: SampleShapes, place: int, axis: int) -> Cells:
    """Returns the cells along one axis of the input at `place`."""
    return Cells.of_length(shapes[place][axis])


def length_of(cells: Cells) -> int:
    """Returns the number of cells, as a function that a formula can call."""
    return cells.length


def moved(cells: Cells, move: Move) -> Cells:
    """Returns where the cells lie after a move."""
    if move.length < 1:
        raise UnknownPlace
    result = cells._replace(
        length=move.length,
        first=cells.first + move.offset * cells.spacing,
        spacing=cells.spacing * move.scale,
        field=cells.field + 2 * move.radius * abs(cells.spacing),
    )
    if move.rolls:
        return _wrapped(cells, result)
    if move.crops:
        return _cropped(cells, result)
    return result


def between(*branches: Cells) -> Cells:
    """Joins branches whose fields are of one size. Each cell then sees what they all do."""
    cells = branches[0]
    for other in branches[1:]:
        if other.wrap != cells.wrap or not math.isclose(other.spacing, cells.spacing):
            raise UnknownPlace
    least = min(branch.first for branch in branches)
    most = max(branch.first for branch in branches)
    return cells._replace(
        first=(least + most) / 2,
        field=cells.field + most - least,
        low=min(branch.low for branch in branches),
        high=max(branch.high for branch in branches),
    )


def end_to_end(pieces: list[Cells]) -> Cells:
    """Concatenates pieces along their axis.

    They must follow on from each other, or repeat each cell as often as the others.
    """
    if any(piece.wrap for piece in pieces):
        raise UnknownPlace
    centres = np.concatenate([piece.centres() for piece in pieces])
    differs_from_first = np.abs(centres - centres[0]) > ROUNDING
    repeats = int(np.argmax(differs_from_first))
    if not repeats or len(centres) % repeats:
        raise UnknownPlace
    spacing = float(centres[repeats] - centres[0])
    expected = centres[0] + spacing * (np.arange(len(centres)) // repeats)
    if np.abs(centres - expected).max() > ROUNDING:
        raise UnknownPlace
    return Cells(
        len(centres),
        first=float(centres[0]) - spacing / 2 + spacing / repeats / 2,
        spacing=spacing / repeats,
        field=max(piece.field for piece in pieces),
        low=min(piece.low for piece in pieces),
        high=max(piece.high for piece in pieces),
    )


def _ends(cells: Cells) -> list[float]:
    """Returns the centres of the outermost cells, the lower first."""
    return sorted([cells.first, cells.first + (cells.length - 1) * cells.spacing])


def _cropped(before: Cells, after: Cells) -> Cells:
    """Narrows the input to what the remaining cells see.

    An end moves only if more was cut there than a stride steps over.
    """
    old_first, old_last = _ends(before)
    first, last = _ends(after)
    stride = abs(after.spacing) - ROUNDING
    low, high = after.low, after.high
    if first - old_first > stride:
        low = first - after.field / 2
    if old_last - last > stride:
        high = last + after.field / 2
    if after.wrap and (low, high) != (after.low, after.high):
        raise UnknownPlace
    return after._replace(low=max(low, after.low), high=min(high, after.high))


def _wrapped(before: Cells, after: Cells) -> Cells:
    """Records a roll, which must cover the same stretch as any earlier one."""
    period = before.length * abs(before.spacing)
    edge = _ends(before)[0] - abs(before.spacing) / 2
    wrap = before.wrap or Wrap(edge, period, shift=0)
    if abs(wrap.period - period) + abs(wrap.start + wrap.shift - edge) > ROUNDING:
        raise UnknownPlace
    shift = wrap.shift + after.first - before.first
    if abs(math.remainder(shift, period)) < ROUNDING:  # It has been rolled back.
        return after._replace(first=after.first - shift, wrap=None)
    return after._replace(wrap=wrap._replace(shift=shift))
