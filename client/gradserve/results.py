"""What calls return."""

import builtins
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradserve.errors import Error
from gradserve.options import Options

Array = NDArray[Any]
Shape = tuple[int | None, ...]
_PNG_START = b"\x89PNG"
_NOTEBOOK_SIDE = 800


class Box(NamedTuple):
    """A rectangle in pixels, measured from the top left corner."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class Region:
    """A connected area of heat, with one coordinate for each position axis of what was sent. `stop` is past its end."""

    start: tuple[int, ...]
    stop: tuple[int, ...]
    peak: tuple[int, ...]
    peak_value: float
    share: float

    @property
    def box(self) -> Box:
        """Its extent along the last two axes of an image, a volume or a video."""
        if len(self.start) < 2:
            raise AttributeError("A region of a series has no box. Use `start` and `stop`.")
        (*_, top, left), (*_, bottom, right) = self.start, self.stop
        return Box(left, top, right - left, bottom - top)


@dataclass(frozen=True, slots=True, eq=False)
class Map:
    """Where the model looked for one class, at one layer."""

    heatmap: Array | Any = field(repr=False)
    """None unless the `format` asked for is "float32" or "uint8"."""
    target: int
    label: str | None
    score: float
    blank: bool
    layer: str = ""
    input: str = field(default="", repr=False)
    axes: tuple[int, ...] = field(default=(), repr=False)
    """The position axes of that input's samples. Empty if the map cannot be laid over them."""
    regions: tuple[Region, ...] = ()
    picture: bytes | None = field(default=None, repr=False)
    """The file that the server drew, if the `format` asked for is "png" or "jpeg"."""
    align: str | None = field(default=None, repr=False)
    """How its cells are laid over the input: "field", "stretch" or "ends". None if they cannot be."""
    spans: tuple[tuple[float, float], ...] = field(default=(), repr=False)
    """For a map at its layer's resolution: the part of each of `axes` that its cells cover, where (0, 1) is all."""
    score_kind: str = "value"
    """What `score` is: "probability", "log-probability", "logit", "similarity" or "value"."""
    no_gradient: bool = False
    """Whether the map is all zeros because the score has no gradient at this layer. It is then not `blank`."""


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
    _sample: Any = field(default=None, repr=False)

    @property
    def heatmap(self) -> Array | Any:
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
    def no_gradient(self) -> bool:
        return self._answered.maps[0].no_gradient

    @property
    def score_kind(self) -> str:
        return self._answered.maps[0].score_kind

    @property
    def layer(self) -> str | None:
        return self.maps[0].layer if self.maps else None

    @property
    def regions(self) -> tuple[Region, ...]:
        return self._answered.maps[0].regions

    @property
    def picture(self) -> bytes | None:
        return self._answered.maps[0].picture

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

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows. None makes it fall back on the text."""
        if not self.maps:
            return None
        if self.heatmap is None:
            return self.picture if self.picture and self.picture.startswith(_PNG_START) else None
        try:
            from gradserve.drawing import draw
        except ImportError:
            return None
        return draw(
            self, self._sample, max_side=int(_NOTEBOOK_SIDE * min(math.sqrt(len(self.maps)), 2))
        )

    def _repr_jpeg_(self) -> bytes | None:
        return (
            self.picture
            if self.maps and self.picture and not self.picture.startswith(_PNG_START)
            else None
        )


def in_notebook() -> bool:
    return hasattr(builtins, "__IPYTHON__")


def with_sample(result: Result, sample: Any) -> Result:
    """In a notebook, the result with a copy of its sample to draw. Elsewhere a result keeps no input alive."""
    if not in_notebook() or not result.maps:
        return result
    return replace(result, _sample=_snapshot(sample))


def _snapshot(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return {str(name): _snapshot(value) for name, value in sample.items()}
    return bytes(sample) if isinstance(sample, bytes | bytearray) else np.asarray(sample).copy()


@dataclass(frozen=True, slots=True)
class InputInfo:
    name: str
    dtype: str
    shape: Shape
    accepts_images: bool
    position_axes: tuple[int, ...] = ()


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
