"""Draws maps over their samples. Needs the `draw` extra: `pip install "./client[draw]"`."""

import math
from collections.abc import Sequence

import cv2

from gradserve.drawing import canvas, overlays, scenes, traces
from gradserve.errors import InvalidArgument
from gradserve.options import Options
from gradserve.results import Array, Box, Map, Result
from gradserve.samples import Sample

__all__ = ["draw"]

_ENCODINGS = {
    "png": [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_UP],
    "jpeg": [cv2.IMWRITE_JPEG_QUALITY, 90],
}
_MIN_PANEL = 320  # Text needs this much. A smaller picture is drawn at this size and shrunk.


def draw(
    explanation: Result | Map,
    sample: Sample | None = None,
    *,
    box: Box | None = None,
    options: Options | None = None,
    predicted: int | None = None,
    predicted_label: str | None = None,
    format: str = "png",
    max_side: int = 800,
    channels: Sequence[str] = (),
) -> bytes:
    """Returns a "png" or "jpeg" file, neither side of which is longer than `max_side`. Threads may call it at once.

    `sample` is what was sent; without it the heat is drawn alone. A result's maps are drawn side by side.
    `box`, `options`, `predicted` and `predicted_label` are the result's, for when only a map is given. The prediction
    is named under a map of another class. `channels` names the traces of a series.
    """
    if format not in _ENCODINGS:
        raise InvalidArgument(f"format must be 'png' or 'jpeg', but got {format!r}.")
    if max_side < 1:
        raise InvalidArgument(f"max_side must be a number of pixels, but got {max_side!r}.")
    maps: Sequence[Map]
    if isinstance(explanation, Result):
        if explanation.error:
            raise explanation.error
        maps, box, options = explanation.maps, box or explanation.box, explanation.options
        predicted, predicted_label = explanation.predicted, explanation.predicted_label
    else:
        maps = [explanation]
    if all(one.target in (predicted, -1) for one in maps):  # A similarity has no class.
        predicted = None
    columns = math.ceil(math.sqrt(len(maps)))
    side = max((max_side + canvas.GAP) // columns - canvas.GAP, _MIN_PANEL)
    height = side - canvas.CAPTION_HEIGHT - (0 if predicted is None else canvas.FOOTER_HEIGHT)
    options = options or Options(normalize=False)
    picture = canvas.sheet(
        [_panel(one, sample, box, options, side, height, channels) for one in maps], columns
    )
    if predicted is not None:
        picture = canvas.with_prediction(picture, predicted, predicted_label)
    if (scale := max_side / max(picture.shape[:2])) < 1:
        picture = canvas.resized(
            picture, *(max(int(length * scale), 1) for length in picture.shape[:2])
        )
    return cv2.imencode(f".{format}", picture, _ENCODINGS[format])[1].tobytes()


def _panel(
    one: Map,
    sample: Sample | None,
    box: Box | None,
    options: Options,
    side: int,
    height: int,
    channels: Sequence[str],
) -> Array:
    scene = scenes.compose(one, sample, box, side)
    colours, note = canvas.COLOURS, "importance"
    if scene.heat.ndim == 1:
        body, note = traces.plot(scene, side, height, channels)
        colours = traces.COLOURS
    elif scene.heat.ndim == 2:
        body = overlays.image(scene, side, height)
    else:
        body, note = overlays.slices(scene, side, height)
    return canvas.captioned(body, one, options, note, colours, scene.peak, _MIN_PANEL)
