"""Heat over an image, and over the slices of a volume or the frames of a video."""

import dataclasses
import math

import cv2
import numpy as np

from gradserve.drawing import canvas, lettering
from gradserve.drawing.scenes import Scene
from gradserve.results import Array, Box

_MIN_SIDE = 448  # A smaller image is enlarged to this.
_MAX_ASPECT = 6  # A narrower tensor is stretched to this.
_MAX_SLICES = 16
_MIN_SLICE = 96
_HEAT_OPACITY = 0.55
_UNSEEN_BRIGHTNESS = 0.2


def image(scene: Scene, max_width: int, max_height: int) -> Array:
    longest = max(*scene.positions, _MIN_SIDE)
    size = _fitted(
        scene.positions,
        min(max_height, longest),
        min(max_width, longest),
        stretch=not scene.is_photo,
    )
    pixels = scene.values
    if pixels is not None and not scene.is_photo:
        (pixels,) = _as_pixels([pixels], size)
    return _overlay(scene, pixels, scene.heat, [region.box for region in scene.regions], size)


def slices(scene: Scene, max_width: int, max_height: int) -> tuple[Array, str]:
    """Returns a sheet of evenly spaced slices with the hottest among them, and a note on what it shows."""
    scene = _depth_first(scene)
    stack, plane = scene.positions[:-2], scene.positions[-2:]
    total = math.prod(stack)
    count = min(total, _MAX_SLICES, max(max_width * max_height // _MIN_SLICE**2, 1))
    shown = np.linspace(0, total - 1, count).round().astype(int)
    if scene.peak:
        hot = np.unravel_index(scene.heat.argmax(), scene.heat.shape)
        place = [
            int((i + 0.5) * length / own)
            for i, length, own in zip(hot, stack, scene.heat.shape, strict=False)
        ]
        hottest = np.ravel_multi_index(place, stack)
        shown[np.abs(shown - hottest).argmin()] = hottest
    indices = [tuple(map(int, np.unravel_index(number, stack))) for number in shown]

    def tile_size(columns: int) -> tuple[int, int]:
        rooms = zip((max_height, max_width), (-(-count // columns), columns), strict=True)
        return _fitted(
            plane,
            *((room + canvas.GAP) // tiles - canvas.GAP for room, tiles in rooms),
            stretch=True,
        )

    columns = max(
        range(1, count + 1), key=lambda columns: (tile_size(columns), -(-count % columns))
    )
    size = tile_size(columns)
    planes = (
        None
        if scene.values is None
        else _as_pixels([scene.values[index] for index in indices], size)
    )
    tiles = []
    for number, index in enumerate(indices):
        boxes = [
            region.box
            for region in scene.regions
            if all(
                start <= i < stop
                for i, start, stop in zip(index, region.start, region.stop, strict=False)
            )
        ]
        tile = _overlay(
            scene,
            planes[number] if planes else None,
            _heat_at(scene.heat, index, stack),
            boxes,
            size,
        )
        name = ", ".join(map(str, index))
        tile[:17, : lettering.text_width(name) + 7] = 0
        lettering.write(tile, name, 3, 13, colour=lettering.WHITE)
        tiles.append(tile)
    return canvas.sheet(tiles, columns), f"importance in {count} of {total} slices"


def _depth_first(scene: Scene) -> Scene:
    """Scans are often stored as (side, side, depth), and are best seen along their depth."""
    if len(shape := scene.positions) != 3 or not shape[0] == shape[1] > shape[2]:
        return scene
    regions = tuple(
        dataclasses.replace(
            one, start=(one.start[2], *one.start[:2]), stop=(one.stop[2], *one.stop[:2])
        )
        for one in scene.regions
    )
    values = None if scene.values is None else np.moveaxis(scene.values, 2, 0)
    return dataclasses.replace(
        scene, heat=np.moveaxis(scene.heat, 2, 0), values=values, regions=regions
    )


def _heat_at(heat: Array, index: tuple[int, ...], stack: tuple[int, ...]) -> Array:
    """Linear with half-pixel centres, as the server resizes."""
    for place, length in zip(index, stack, strict=True):
        own = min(max((place + 0.5) * len(heat) / length - 0.5, 0), len(heat) - 1)
        heat = heat[math.floor(own)] * (1 - own % 1) + heat[math.ceil(own)] * (own % 1)
    return heat


def _fitted(
    shape: tuple[int, ...], max_height: int, max_width: int, *, stretch: bool
) -> tuple[int, int]:
    height, width = (
        (max(length, max(shape) / _MAX_ASPECT) for length in shape) if stretch else shape
    )
    scale = min(max_height / height, max_width / width)
    return max(round(height * scale), 1), max(round(width * scale), 1)


def _as_pixels(planes: list[Array], size: tuple[int, int]) -> list[Array]:
    """Stretches tensors to one shared range. Three channels are RGB, and any other number is averaged to grey."""
    rows, columns = (
        max(length // (2 * shown), 1) for length, shown in zip(planes[0].shape, size, strict=False)
    )
    stack = np.stack([plane[::rows, ::columns] for plane in planes])
    stack = np.nan_to_num(
        stack.reshape(*stack.shape[:3], -1).astype(np.result_type(stack, np.float32)), copy=False
    )
    if stack.shape[-1] != 3:
        stack = stack.mean(axis=-1)
    stack -= stack.min()
    stack /= stack.max() or 1
    order = cv2.COLOR_RGB2BGR if stack.ndim == 4 else cv2.COLOR_GRAY2BGR
    return [
        cv2.cvtColor(plane, order) for plane in np.ascontiguousarray(stack * 255 + 0.5, np.uint8)
    ]


def _overlay(
    scene: Scene, pixels: Array | None, heat: Array, regions: list[Box], size: tuple[int, int]
) -> Array:
    height, width = size
    down, across = (
        shown / (length * scene.reduction)
        for shown, length in zip(size, scene.positions[-2:], strict=True)
    )

    def corners(box: Box) -> tuple[int, int, int, int]:
        left, top = min(round(box.x * across), width - 1), min(round(box.y * down), height - 1)
        right, bottom = round((box.x + box.width) * across), round((box.y + box.height) * down)
        return left, top, min(max(right, left + 1), width), min(max(bottom, top + 1), height)

    left, top, right, bottom = corners(scene.box) if scene.box else (0, 0, width, height)
    levels = canvas.resized(scene.levels(heat), bottom - top, right - left)
    picture = colours = cv2.applyColorMap(levels, canvas.COLOURS)
    if pixels is not None:
        pixels = canvas.resized(pixels, height, width)
        picture = cv2.addWeighted(
            pixels[top:bottom, left:right], 1 - _HEAT_OPACITY, colours, _HEAT_OPACITY, 0
        )
        if picture.shape != pixels.shape:
            seen, picture = picture, cv2.convertScaleAbs(pixels, alpha=_UNSEEN_BRIGHTNESS)
            picture[top:bottom, left:right] = seen
    for left, top, right, bottom in map(corners, regions):
        cv2.rectangle(
            picture,
            (left, top),
            (right - 1, bottom - 1),
            canvas.OUTLINE,
            2 if min(size) > 200 else 1,
        )
    return picture
