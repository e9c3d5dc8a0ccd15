"""The keyword options that every `explain` call takes."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from gradserve.errors import InvalidArgument

_INT32_RANGE = range(-(2**31), 2**31)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """What to explain, and how. `None` leaves the choice to the model."""

    layer: str | None = None
    target: int | str | None = None
    top_k: int | None = None
    output: str | None = None
    method: str = "gradcam"
    score: str = "logit"
    counterfactual: bool = False
    normalize: bool = True
    resize: bool = True
    tile_channels: bool = False
    preprocessed: bool = False
    mask: ArrayLike | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not (self.target is None or isinstance(self.target, str) or _is_int32(self.target)):
            raise InvalidArgument(f"target must be a class index or a label, but got {self.target!r}.")
        if not (self.top_k is None or _is_int32(self.top_k)):
            raise InvalidArgument(f"top_k must be a number of classes, but got {self.top_k!r}.")
        for name in ("layer", "output", "method", "score"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InvalidArgument(f"{name} must be a name, but got {value!r}.")


def _is_int32(value: object) -> bool:
    return isinstance(value, int | np.integer) and int(value) in _INT32_RANGE


class OptionKeywords(TypedDict, total=False):
    """`Options` as keyword arguments, for type checkers."""

    layer: str | None
    target: int | str | None
    top_k: int | None
    output: str | None
    method: str
    score: Literal["logit", "output"]
    counterfactual: bool
    normalize: bool
    resize: bool
    tile_channels: bool
    preprocessed: bool
    mask: ArrayLike | None
