"""Decodes image files."""

import io

import cv2
import numpy as np
from PIL import Image

from gradserve import InvalidArgument, ResourceExhausted
from gradserve.results import Array

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
_BY_CHANNELS = {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR_RGB}

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
Image.init()


def decode(content: bytes, channels: int, max_pixels: int) -> Array:
    """Returns an upright (height, width, channels) array of values from 0 to 255. Alpha is dropped."""
    width, height = _size_from_header(content)
    if width * height > max_pixels:
        raise ResourceExhausted(
            f"The image has {width} x {height} pixels, past the limit of {max_pixels} (limits.pixels). Scale it down."
        )
    try:
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), _BY_CHANNELS[channels] | cv2.IMREAD_ANYDEPTH)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise InvalidArgument(f"The image ({len(content)} bytes) is damaged or cut short.")
    if pixels.dtype == np.uint16:
        pixels = pixels * np.float32(255 / 65535)
    elif pixels.dtype != np.uint8:
        raise InvalidArgument(f"The image holds {pixels.dtype} values, whose range is unknown. Send it as a tensor.")
    return pixels.reshape(*pixels.shape[:2], channels)


def _size_from_header(content: bytes) -> tuple[int, int]:
    """OpenCV cannot give a size without decoding. `Image.open` would apply Pillow's own, process-wide limit."""
    for name in _FORMATS:
        read_header, recognises = Image.OPEN[name]
        if recognises and recognises(content[:16]) is True:
            try:
                return read_header(io.BytesIO(content), "").size
            except Exception:  # Each of Pillow's parsers has its own ways to fail.
                raise InvalidArgument(f"The {name} image ({len(content)} bytes) has a damaged header.") from None
    raise InvalidArgument(
        f"The image ({len(content)} bytes, starting {content[:8]!r}) is not a JPEG, PNG, WebP, BMP or TIFF file."
    )
