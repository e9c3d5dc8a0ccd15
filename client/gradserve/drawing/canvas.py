"""What every kind of picture shares: colours, text and the caption. Pixels are 8-bit BGR."""

import functools
from collections.abc import Sequence

import cv2
import numpy as np

from gradserve.options import Options
from gradserve.results import Array, Map

GAP = 4
CAPTION_HEIGHT = 48
COLOURS = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], cv2.COLORMAP_INFERNO)
WHITE, GREY, OUTLINE = (255, 255, 255), (185, 185, 185), (255, 235, 90)
SMALL = 12
_BACKGROUND = 24
_MARGIN = 8
_WEIGHT = 400
_BAR_WIDTH = 64
_MAX_CHARACTERS = 200


def blank(height: int, width: int) -> Array:
    return np.full((height, width, 3), _BACKGROUND, np.uint8)


def resized(pixels: Array, height: int, width: int) -> Array:
    if pixels.shape[:2] == (height, width):
        return pixels
    # Averaging areas is slow, and only needed once bilinear sampling would skip pixels.
    skips = pixels.shape[0] > 2 * height or pixels.shape[1] > 2 * width
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA if skips else cv2.INTER_LINEAR)


def sheet(tiles: Sequence[Array], columns: int) -> Array:
    if len(tiles) == 1:
        return tiles[0]
    height, width = (max(tile.shape[axis] for tile in tiles) + GAP for axis in (0, 1))
    pixels = blank(-(-len(tiles) // columns) * height - GAP, columns * width - GAP)
    for number, tile in enumerate(tiles):
        top, left = number // columns * height, number % columns * width
        pixels[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return pixels


def write(pixels: Array, text: str, x: int, baseline: int, size: int = SMALL, colour: Sequence[int] = GREY) -> None:
    cv2.putText(pixels, text, (x, baseline), colour, cv2.FontFace("sans"), size, _WEIGHT)


@functools.lru_cache(maxsize=4096)
def text_width(text: str, size: int = SMALL) -> int:
    return cv2.getTextSize((0, 0), text, (0, 0), cv2.FontFace("sans"), size, _WEIGHT)[2] if text else 0


def shortened(text: str, width: int, size: int = SMALL) -> str:
    """One line of at most `width` pixels, where the text may hold anything."""
    text = kept = "".join(one if one.isprintable() else " " for one in text[:_MAX_CHARACTERS])
    while kept and (needed := text_width(text, size)) > width:
        kept = kept[: min(len(kept) * max(width, 0) // needed, len(kept) - 1)]
        text = f"{kept}…"
    return text


def captioned(body: Array, one: Map, options: Options, note: str, colours: Array, peak: float, min_width: int) -> Array:
    """Puts the question, the score, the layer and the colour scale above a picture."""
    width = max(body.shape[1], min_width)
    pixels = np.empty((CAPTION_HEIGHT + body.shape[0], width, 3), np.uint8)
    pixels[: CAPTION_HEIGHT if width == body.shape[1] else None] = _BACKGROUND
    left = (width - body.shape[1]) // 2
    pixels[CAPTION_HEIGHT:, left : left + body.shape[1]] = body

    # The index stays whole, since the font lacks some scripts.
    rival = "" if options.contrast is None else f" rather than {options.contrast}"
    facts = f"similarity {one.score:.3g}" if one.target < 0 else f"class {one.target}{rival}, score {one.score:.3g}"
    facts = f"AGAINST {facts}" if options.counterfactual else facts
    room = width - 2 * _MARGIN
    title = f"{shortened(one.label, room - text_width(f'_· {facts}_', 16), 16)} · {facts}" if one.label else facts
    write(pixels, title, _MARGIN, 20, 16, WHITE)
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
    top = "peak" if options.normalize else f"{peak:.2g}" if peak < 10 or peak >= 1e4 else f"{peak:.0f}"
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
