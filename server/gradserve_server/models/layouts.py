"""What a tensor's axes stand for, in terms of the model's inputs."""

import math
from dataclasses import dataclass, replace

Source = tuple[int, int]
"""An input's place, and an axis of its samples."""
Span = tuple[float, float]
BATCH: Source = (-1, 0)
WHOLE: Span = (0, 1)


@dataclass(frozen=True)
class Factor:
    """A run of elements along one source. A reshape can put several factors in one axis."""

    size: int
    source: Source | None = None
    """None for channels, and for whatever could not be followed."""
    flipped: bool = False
    span: Span = WHOLE
    """The part of the source that is covered: less after a crop, more after padding."""
    unpadded: "Factor | None" = None
    """What it was before padding that a convolution may yet use up."""
    inner: bool = False
    """Whether it counts within blocks of the source, like the rows of one window."""
    patches: tuple["Factor", ...] = ()
    """Set for a token axis: these factors, with learned tokens before or after them."""
    leading_tokens: int = 0

    def window(self, start: int, stop: int) -> "Factor":
        """Its elements from `start` to `stop`, which lie outside it for padding."""
        if self.flipped:
            start, stop = self.size - stop, self.size - start
        low, high = self.span
        ends = [round(low + (high - low) * end / self.size, 9) for end in (start, stop)]
        padded = start <= 0 and stop >= self.size
        before = (self.unpadded or self) if padded else None
        return replace(self, size=stop - start, span=(ends[0], ends[1]), unpadded=before)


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
    return {one.source for factor in axis for one in (factor, *factor.patches) if one.source} - {BATCH}


def resized(axis: Axis, size: int) -> Axis:
    """The axis after an op that kept its meaning but perhaps not its length."""
    if size_of(axis) == size and axis:
        return axis
    if len(axis) == 1 and axis[0].patches:
        return resized(axis[0].patches if size_of(axis[0].patches) == size else as_padding(axis), size)
    if len({factor.source for factor in axis if factor.source}) == 1 and axis[0].source:
        return (replace(axis[0], size=size, unpadded=None),)
    return (Factor(size),)


def as_padding(axis: Axis) -> Axis:
    """Constants joined to an axis that is then filtered or resized were padding, and not tokens."""
    if len(axis) != 1 or len(axis[0].patches) != 1:
        return axis if not any(factor.patches for factor in axis) else (Factor(size_of(axis)),)
    (factor,) = axis
    return (factor.patches[0].window(-factor.leading_tokens, factor.size - factor.leading_tokens),)
