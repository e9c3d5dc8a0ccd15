"""What every kind of picture shares: colours and the caption. Pixels are 8-bit BGR."""

from collections.abc import Sequence

import cv2
import numpy as np

from gradserve.drawing.lettering import WHITE, shortened, text_width, write
from gradserve.options import Options
from gradserve.results import Array, Map

GAP = 4
CAPTION_HEIGHT, FOOTER_HEIGHT = 48, 22
COLOURS = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], cv2.COLORMAP_INFERNO)
OUTLINE = (255, 235, 90)
_BACKGROUND = 24
_MARGIN = 8
_BAR_WIDTH = 64


def blank(height: int, width: int) -> Array:
    return np.full((height, width, 3), _BACKGROUND, np.uint8)


def resized(pixels: Array, height: int, width: int) -> Array:
    if pixels.shape[:2] == (height, width):
        return pixels
    # Averaging areas is slow, and only needed once bilinear sampling would skip pixels.
    skips = pixels.shape[0] > 2 * height or pixels.shape[1] > 2 * width
    return cv2.resize(
        pixels, (width, height), interpolation=cv2.INTER_AREA if skips else cv2.INTER_LINEAR
    )


def sheet(tiles: Sequence[Array], columns: int) -> Array:
    if len(tiles) == 1:
        return tiles[0]
    height, width = (max(tile.shape[axis] for tile in tiles) + GAP for axis in (0, 1))
    pixels = blank(-(-len(tiles) // columns) * height - GAP, columns * width - GAP)
    for number, tile in enumerate(tiles):
        top, left = number // columns * height, number % columns * width
        pixels[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return pixels


def captioned(
    body: Array, one: Map, options: Options, note: str, colours: Array, peak: float, min_width: int
) -> Array:
    """Puts the question, the score, the layer and the colour scale above a picture."""
    width = max(body.shape[1], min_width)
    pixels = np.empty((CAPTION_HEIGHT + body.shape[0], width, 3), np.uint8)
    pixels[: CAPTION_HEIGHT if width == body.shape[1] else None] = _BACKGROUND
    left = (width - body.shape[1]) // 2
    pixels[CAPTION_HEIGHT:, left : left + body.shape[1]] = body

    # The index stays whole, since the font lacks some scripts.
    rival = "" if options.contrast is None else f" rather than {options.contrast}"
    score = f"{one.score_kind} {one.score:.3g}"
    facts = (
        f"similarity {one.score:.3g}" if one.target < 0 else f"class {one.target}{rival}, {score}"
    )
    facts = f"AGAINST {facts}" if options.counterfactual else facts
    room = width - 2 * _MARGIN
    title = (
        f"{shortened(one.label, room - text_width(f'_· {facts}_', 16), 16)} · {facts}"
        if one.label
        else facts
    )
    write(pixels, title, _MARGIN, 20, 16, WHITE)
    if one.no_gradient:
        write(
            pixels,
            shortened(f"No gradient reaches layer {one.layer}.", room, 13),
            _MARGIN,
            39,
            13,
            OUTLINE,
        )
        return pixels
    if one.blank:
        write(
            pixels,
            f"Blank map: nothing here is evidence {'against' if options.counterfactual else 'for'} it.",
            _MARGIN,
            39,
            13,
            OUTLINE,
        )
        return pixels
    top = (
        "peak"
        if options.normalize
        else f"{peak:.2g}"
        if peak < 10 or peak >= 1e4
        else f"{peak:.0f}"
    )
    bar = width - _MARGIN - text_width(top) - GAP - _BAR_WIDTH
    pixels[30:39, bar : bar + _BAR_WIDTH] = colours[:: len(colours) // _BAR_WIDTH, 0]
    write(pixels, "0", bar - 12, 39)
    write(pixels, top, bar + _BAR_WIDTH + GAP, 39)
    parts = [f"{note[:1].upper()}{note[1:]}", options.method, one.layer and f"layer {one.layer}"]
    room = bar - 20 - _MARGIN
    if text_width(line := " · ".join(filter(None, parts))) > room and note == "importance":
        line = " · ".join(filter(None, [options.method, one.layer]))
    write(pixels, shortened(line, room), _MARGIN, 39)
    return pixels


def with_prediction(picture: Array, predicted: int, label: str | None) -> Array:
    footer, start, end = (
        blank(FOOTER_HEIGHT, picture.shape[1]),
        "The model predicted",
        f"class {predicted}",
    )
    room = picture.shape[1] - 2 * _MARGIN - text_width(f"{start}_ ({end})", 14)
    line = f"{start} {shortened(label, room, 14)} ({end})" if label else f"{start} {end}"
    write(footer, line, _MARGIN, 16, 14, OUTLINE)
    return np.vstack([picture, footer])
