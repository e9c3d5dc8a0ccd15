"""What calls return."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradserve.errors import Error
from gradserve.options import Options

Array = NDArray[Any]
Shape = tuple[int | None, ...]


class Box(NamedTuple):
    """A rectangle in pixels, measured from the top left corner."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True, slots=True, eq=False)
class Map:
    """Where the model looked for one class."""

    heatmap: NDArray[np.float32] = field(repr=False)
    target: int
    label: str | None
    score: float
    blank: bool


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Result:
    """The prediction and the maps for one sample.

    A sample that failed in a stream has only `request_id` and `error`; reading its map or its outputs
    raises that error.
    """

    request_id: str
    maps: tuple[Map, ...] = ()
    predicted: int | None = None
    predicted_label: str | None = None
    named_outputs: dict[str, Array | None] = field(default_factory=dict, repr=False)
    box: Box | None = None
    model: str = ""
    model_version: int = 0
    fingerprint: str = ""
    engine: str = ""
    options: Options = field(default=Options(), repr=False)
    error: Error | None = None

    @property
    def heatmap(self) -> NDArray[np.float32]:
        return self._answered.maps[0].heatmap

    @property
    def target(self) -> int:
        return self._answered.maps[0].target

    @property
    def label(self) -> str | None:
        return self._answered.maps[0].label

    @property
    def score(self) -> float:
        return self._answered.maps[0].score

    @property
    def blank(self) -> bool:
        return self._answered.maps[0].blank

    @property
    def layer(self) -> str | None:
        return self.options.layer

    @property
    def outputs(self) -> Any:
        """The model's output for this sample: an array, or a dict of them if it has several."""
        outputs = self._answered.named_outputs
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    @property
    def _answered(self) -> "Result":
        if self.error is not None:
            raise self.error
        return self


@dataclass(frozen=True, slots=True)
class InputInfo:
    name: str
    dtype: str
    shape: Shape
    accepts_images: bool


@dataclass(frozen=True, slots=True)
class OutputInfo:
    name: str
    shape: Shape
    task: str
    classes: int
    labels: tuple[str, ...] = field(repr=False)
    default_layer: str


@dataclass(frozen=True, slots=True)
class LayerInfo:
    name: str
    shape: Shape
    warm: bool


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What a caller needs to know about a model. In a shape, `None` is an axis of any size."""

    name: str
    version: int
    fingerprint: str
    engine: str
    device: str
    inputs: tuple[InputInfo, ...]
    outputs: tuple[OutputInfo, ...]
    layers: tuple[LayerInfo, ...] = field(repr=False)
    default_layer: str
    batch_sizes: tuple[int, ...]
