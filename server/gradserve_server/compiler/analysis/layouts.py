"""What a tensor's axes stand for, in terms of the model's inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from gradserve_server.geometry import cells, moves
from gradserve_server.geometry.cells import Move
from gradserve_server.geometry.formulas import Formula, Number

Source = tuple[int, int]
"""An input's place, and an axis of its samples."""
BATCH: Source = (-1, 0)


@dataclass(frozen=True)
class Block:
    """Marks a factor that counts within blocks, like the rows of one window."""

    of: "Factor"
    """The factor that a reshape cut into blocks."""
    size: int


@dataclass(frozen=True)
class Factor:
    """A run of elements along one source. A reshape can put several factors in one axis."""

    size: int
    source: Source | None = None
    """None for channels, and for whatever could not be followed."""
    cells: Formula | None = field(default=None, repr=False)
    """Gives the `Cells` of a factor that runs along an input."""
    lost: bool = False
    """Whether it may hold positions, moved in a way that could not be followed."""
    within: Block | None = None
    blocks: Block | None = None
    """Set on the factor that counts those blocks, until an op changes it."""
    dilation: int = 1
    """Above 1 inside a dilated convolution, which keeps all but one of that many cells in the batch."""
    patches: tuple["Factor", ...] = ()
    """Set for a token axis: these factors, with learned tokens before or after them."""
    leading_tokens: int = 0

    @property
    def length(self) -> Number:
        """Its size for any input."""
        return self.size if self.cells is None else Formula(cells.length_of, (self.cells,))

    def moved(self, size: int, move: Callable[..., Move], *arguments: Any) -> "Factor":
        """The factor after one of `geometry.moves`, which leaves it `size` long at the trial shapes."""
        step = Formula(move, (self.length, *arguments))
        return replace(self, size=size, cells=Formula(cells.moved, (self.cells, step)), blocks=None)


Axis = tuple[Factor, ...]


@dataclass(frozen=True)
class Layout:
    axes: tuple[Axis, ...]
    frame: tuple[Factor, int] | None = None
    """Set if the tensor comes from one index along a source."""
    filtered_along: frozenset[Source] = frozenset()
    """The sources along which weights have been applied on the way here. These are positions, not channels."""
    is_input: bool = True
    """Whether no weights have mixed the input's values yet."""


def size_of(axis: Axis) -> int:
    return math.prod(factor.size for factor in axis)


def is_followed(axis: Axis) -> bool:
    return any(factor.source or factor.patches for factor in axis)


def sources_of(axis: Axis) -> set[Source]:
    factors = [*axis, *(patch for factor in axis for patch in factor.patches)]
    return {factor.source for factor in factors if factor.source} - {BATCH}


def unfollowed(axis: Axis, size: int) -> Axis:
    """What is left of an axis whose elements were moved in an unknown way. Channels and the batch stay so."""
    if len(axis) == 1 and axis[0].source == BATCH:
        return (Factor(size, BATCH),)
    lost = bool(sources_of(axis)) or any(factor.lost for factor in axis)
    return (Factor(size, lost=lost),)


def as_positions(axis: Axis) -> Factor | None:
    """The axis as one run of cells along an input, if it is one."""
    first, *rest = axis or (Factor(1),)
    if (
        len(first.patches) == 1 and not rest
    ):  # Constants that are then filtered were padding, and not tokens.
        inner = as_positions(first.patches)
        after = first.size - first.leading_tokens - size_of(first.patches)
        return inner and inner.moved(first.size, moves.pad, first.leading_tokens, after)
    if first.cells is None or any(
        factor.source or factor.lost or factor.patches for factor in rest
    ):
        return None
    if rest:  # Upsampling: each cell is followed by its copies.
        return first.moved(size_of(axis), moves.repeat, size_of(tuple(rest)))
    return first
