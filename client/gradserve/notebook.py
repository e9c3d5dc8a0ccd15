"""Draws a result for a notebook, if the `draw` extra is installed."""

import math
from typing import Any

from gradserve.results import Result

_SIDE_FOR_ONE_MAP = 800
_MAX_ENLARGEMENT = 2


def draw_png(result: Result, sample: Any) -> bytes | None:
    """A picture of a result's maps over its sample, or None without OpenCV and Pillow."""
    try:
        from gradserve.drawing import draw
    except ImportError:
        return None
    enlargement = min(math.sqrt(len(result.maps)), _MAX_ENLARGEMENT)
    return draw(result, sample, max_side=int(_SIDE_FOR_ONE_MAP * enlargement))
