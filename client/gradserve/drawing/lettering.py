"""Text in any script that the fonts cover. Pixels are 8-bit BGR."""

import functools
import threading
from importlib.metadata import distribution

import cv2
import numpy as np

from gradserve.results import Array

Colour = tuple[int, int, int]
WHITE, GREY = (255, 255, 255), (185, 185, 185)
SMALL = 12
_WEIGHT = 400
_MAX_CHARACTERS = 200
_OVERHANG = 2  # A letter such as j starts left of its place.
_FIRST_IDEOGRAPH, _MIN_IDEOGRAPH_SIZE = "\N{CJK RADICAL REPEAT}", 14
# Where its own font lacks a character, OpenCV tries these two slots, which its wheels leave empty.
_FALLBACKS = {
    "italic": ("fontpkg-noto-sans", "fontpkg_noto_sans/files/NotoSans[wdth,wght].ttf"),
    "uni": ("noto-cjk-sans-jp-regular", "noto_cjk_sans_jp_regular/NotoSansCJKjp-Regular.otf"),
}
_loading = threading.Lock()


def write(pixels: Array, text: str, x: int, baseline: int, size: int = SMALL, colour: Colour = GREY) -> None:
    """Light on dark. What falls outside `pixels` is cut off."""
    stamp, top, left = _stamp(text, size, colour), baseline - 2 * size, x - _OVERHANG
    stamp = stamp[max(-top, 0) : max(len(pixels) - top, 0), max(-left, 0) : max(pixels.shape[1] - left, 0)]
    under = pixels[max(top, 0) :, max(left, 0) :][: len(stamp), : stamp.shape[1]]
    np.maximum(under, stamp, out=under)


@functools.lru_cache(maxsize=4096)
def text_width(text: str, size: int = SMALL) -> int:
    return cv2.getTextSize((0, 0), text, (0, 0), *_font(text, size))[2] if text else 0


@functools.lru_cache(maxsize=256)
def shortened(text: str, width: int, size: int = SMALL) -> str:
    """One line of at most `width` pixels, where the text may hold anything."""
    text = kept = "".join(one if one.isprintable() else " " for one in text[:_MAX_CHARACTERS])
    while kept and (needed := text_width(text, size)) > width:
        kept = kept[: min(len(kept) * max(width, 0) // needed, len(kept) - 1)]
        text = f"{kept}…"
    return text


@functools.lru_cache(maxsize=256)
def _stamp(text: str, size: int, colour: Colour) -> Array:
    """Names and ticks recur in every picture of a run. The baseline is two sizes down."""
    stamp = np.zeros((size * 5 // 2, text_width(text, size) + 2 * _OVERHANG, 3), np.uint8)
    cv2.putText(stamp, text, (_OVERHANG, 2 * size), colour, *_font(text, size))
    return stamp


def _font(text: str, size: int) -> tuple[cv2.FontFace, int, int]:
    last = max(text.replace("…", ""), default="")
    if last > "\xff":
        with _loading:
            _load_fallbacks()
    return cv2.FontFace("sans"), max(size, _MIN_IDEOGRAPH_SIZE) if last >= _FIRST_IDEOGRAPH else size, _WEIGHT


@functools.cache
def _load_fallbacks() -> None:
    """Not until needed, since each thread that writes then holds its own copy of them."""
    for slot, (package, name) in _FALLBACKS.items():
        cv2.FontFace.setBuiltinFont(slot, str(distribution(package).locate_file(name)))
