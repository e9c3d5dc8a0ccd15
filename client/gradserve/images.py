"""Decodes image files, for the server and for drawing alike. Needs the `draw` extra."""

import io

import cv2
import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

from gradserve.errors import InvalidArgument, ResourceExhausted
from gradserve.results import Array

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
_MAX_PREVIEW_PIXELS = 2**30  # OpenCV's own limit.
_BY_CHANNELS = {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR_RGB}
_BY_REDUCTION = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
Image.init()


def decode(content: bytes, channels: int, max_pixels: int) -> Array:
    """Returns an upright (height, width, channels) array of the file's own values, as uint8 or uint16.

    Alpha is dropped.
    """
    header = _read_header(content)
    width, height = header.size
    if width * height > max_pixels:
        raise ResourceExhausted(
            f"The image has {width} x {height} pixels, past the limit of {max_pixels} (limits.pixels). Scale it down."
        )
    if header.mode in ("F", "I"):
        raise InvalidArgument(
            "The image holds signed or 32-bit values, whose range is unknown. Send it as a tensor."
        )
    pixels: Array | None
    try:
        if (
            _is_8_bit_tiff(header) and header.has_transparency_data
        ):  # OpenCV would darken it by its alpha.
            pixels = np.asarray(
                ImageOps.exif_transpose(header).convert("RGB" if channels == 3 else "L")
            )
        else:
            pixels = cv2.imdecode(
                np.frombuffer(content, np.uint8), _BY_CHANNELS[channels] | cv2.IMREAD_ANYDEPTH
            )
    except (cv2.error, OSError, ValueError):
        pixels = None
    if pixels is None or pixels.dtype not in (np.uint8, np.uint16):
        raise InvalidArgument(f"The image ({len(content)} bytes) is damaged or cut short.")
    return pixels.reshape(*pixels.shape[:2], channels)


def preview(content: bytes, side: int) -> tuple[Array, int]:
    """As `decode`, but 8-bit BGR, and smaller by the factor returned where a JPEG has `side` pixels to spare.

    A 16-bit file that uses under half of its range, as most scans do, has its largest value shown as white.
    """
    header = _read_header(content)
    factor = next(
        (
            one
            for one in _BY_REDUCTION
            if header.format == "JPEG" and max(header.size) >= one * side
        ),
        1,
    )
    if (
        factor > 1
        and (pixels := cv2.imdecode(np.frombuffer(content, np.uint8), _BY_REDUCTION[factor]))
        is not None
    ):
        return pixels, factor
    pixels = decode(content, 3, _MAX_PREVIEW_PIXELS)
    if pixels.dtype == np.uint16:
        largest = int(pixels.max())
        white = largest if 0 < largest < 2**15 else 2**16 - 1
        pixels = cv2.convertScaleAbs(pixels, alpha=255 / white)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), 1


def _is_8_bit_tiff(header: Image.Image) -> bool:
    return isinstance(header, TiffImageFile) and 16 not in header.tag_v2.get(BITSPERSAMPLE, ())


def _read_header(content: bytes) -> Image.Image:
    """OpenCV cannot give a size without decoding. `Image.open` would apply Pillow's own, process-wide limit."""
    for name in _FORMATS:
        read_header, recognises = Image.OPEN[name]
        if recognises and recognises(content[:16]) is True:
            try:
                return read_header(io.BytesIO(content), "")
            except Exception:  # Each of Pillow's parsers has its own ways to fail.
                raise InvalidArgument(
                    f"The {name} image ({len(content)} bytes) has a damaged header."
                ) from None
    raise InvalidArgument(
        f"The image ({len(content)} bytes, starting {content[:8]!r}) is not a JPEG, PNG, WebP, BMP or TIFF file."
    )
