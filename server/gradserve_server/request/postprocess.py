"""Turns an engine's map into what the caller asked for: values, regions or a picture."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from gradserve import Box, Map, Options, Region
from gradserve.drawing import draw
from gradserve.results import Array
from gradserve_server.compiler.analysis.outputs import Output
from gradserve_server.compiler.scores import NO_CLASS
from gradserve_server.request.inputs import Prepared
from gradserve_server.request.options import PICTURES
from gradserve_server.request.placement import Frame, Overlay, Placement
from gradserve_server.request.regions import MAX_REGIONS, find_regions
from gradserve_server.request.runner import RawMap

_BYTES_PER_VALUE = {"float32": 4, "uint8": 1}
_PICTURE_SIDE = 800
_BYTES_PER_PIXEL = {"png": 3, "jpeg": 1}  # For a picture of noise.
_BYTES_PER_REGION, _BYTES_PER_MAP = 48, 128


def map_bytes(placement: Placement, sample: Sequence[Prepared], options: Options) -> int:
    """At most what one map will take, as it waits to be presented or in the reply."""
    size = _BYTES_PER_PIXEL.get(options.format, 0) * _PICTURE_SIDE**2
    size += _BYTES_PER_VALUE.get(options.format, 0) * placement.elements(sample, options)
    size += MAX_REGIONS * _BYTES_PER_REGION if options.regions else 0
    return _BYTES_PER_MAP + max(size, 4 * placement.own_elements(sample))


def present(
    raw: RawMap,
    predicted: int,
    output: Output,
    placement: Placement,
    overlay: Overlay | None,
    sent: Prepared,
    options: Options,
    room: int | None,
) -> Map:
    """`overlay` is None if the map cannot be placed. `room` is the bytes that it may take, if it must be kept small."""
    own, peak = own_map(raw, overlay, normalize=options.normalize)
    frames = placement.frames(sent)
    heatmap = over_input = None
    regions: tuple[Region, ...] = ()
    if options.regions or options.format in PICTURES:
        over_input = overlay.resized(own, frames) if overlay else own
        most = None if room is None else max(room // (2 * _BYTES_PER_REGION), 1)
        regions = tuple(find_regions(over_input, options.regions)[:most]) if options.regions else ()
        if overlay and sent.encoded and sent.box:
            regions = tuple(_in_photo(region, over_input, sent.box) for region in regions)
    room = room and max(room - _BYTES_PER_MAP - len(regions) * _BYTES_PER_REGION, 4)
    if size := _BYTES_PER_VALUE.get(options.format):
        heatmap = _values(own, placement, overlay, sent, options, room and room // size)
        heatmap = (
            heatmap if options.format == "float32" else np.rint(heatmap * 255).astype(np.uint8)
        )
    no_gradient = raw.no_gradient and not peak
    finished = Map(
        heatmap,
        raw.target,
        output.label(raw.target),
        raw.score,
        blank=not (peak or no_gradient),
        layer=placement.layer,
        input=placement.input,
        axes=placement.axes if overlay else (),
        regions=regions,
        align=overlay.align if overlay else None,
        spans=overlay.spans(frames)
        if overlay and heatmap is not None and not options.resize
        else (),
        score_kind="similarity" if raw.target == NO_CLASS else output.score_kind,
        no_gradient=no_gradient,
    )
    if options.format not in PICTURES:
        return finished
    side = (
        _PICTURE_SIDE
        if room is None
        else min(math.isqrt(room // _BYTES_PER_PIXEL[options.format]), _PICTURE_SIDE)
    )
    picture = draw(
        dataclasses.replace(finished, heatmap=over_input),
        sent.original,
        box=sent.box,
        options=options,
        predicted=predicted,
        predicted_label=output.label(predicted),
        format=options.format,
        max_side=side,
    )
    return dataclasses.replace(finished, picture=picture)


def own_map(raw: RawMap, overlay: Overlay | None, *, normalize: bool) -> tuple[Array, float]:
    """The map at its layer's resolution, and its peak."""
    if overlay is None:
        return raw.heatmap, raw.peak
    heatmap = overlay.ordered(raw.heatmap).reshape(raw.heatmap.shape)
    if not overlay.excludes_cells:
        return heatmap, raw.peak
    peak = float(heatmap.max())
    return (heatmap / peak, 1) if peak and normalize else (heatmap, peak)


def _values(
    own: Array,
    placement: Placement,
    overlay: Overlay | None,
    sent: Prepared,
    options: Options,
    most: int | None,
) -> Array:
    """The map as it is sent: resized and tiled if that was asked, and scaled down to at `most` that many values."""
    channels = 1
    if overlay and options.tile_channels:
        channels = math.prod(
            size for axis, size in enumerate(sent.shape) if axis not in placement.axes
        )
    most = most and max(most // channels, 1)
    if overlay and options.resize:
        heatmap = overlay.resized(own, _within(placement.frames(sent), most))
    else:
        heatmap = own.reshape(overlay.shape) if overlay and channels > 1 else own
        if most and heatmap.size > most:
            heatmap = Overlay.plain(heatmap.shape).resized(
                heatmap, _within(list(map(Frame, heatmap.shape)), most)
            )
    return placement.tiled(heatmap, sent) if channels > 1 else heatmap


def _within(frames: list[Frame], most: int | None) -> list[Frame]:
    """Shrinks the frames alike until they hold at `most` that many values."""
    excess = math.prod(frame.length for frame in frames) / most if most else 0
    if excess <= 1:
        return frames
    return [
        frame._replace(length=max(int(frame.length / excess ** (1 / len(frames))), 1))
        for frame in frames
    ]


def _in_photo(region: Region, heatmap: Array, box: Box) -> Region:
    """An encoded image's map has the model's size, and covers `box` of the photo."""
    corner, scale = np.array([box.y, box.x]), np.divide([box.height, box.width], heatmap.shape)
    start, stop = np.floor(scale * region.start + 1e-9), np.ceil(scale * region.stop - 1e-9)
    peak = np.floor(np.add(region.peak, 0.5) * scale)
    start, stop, peak = (
        tuple((corner + point).astype(int).tolist()) for point in (start, stop, peak)
    )
    return dataclasses.replace(region, start=start, stop=stop, peak=peak)
