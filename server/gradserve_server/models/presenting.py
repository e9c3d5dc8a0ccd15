"""Turns an engine's map into what the caller asked for: values, regions or a picture."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from gradserve import Box, Map, Options, Region
from gradserve.drawing import draw
from gradserve.results import Array
from gradserve_server.cam.regions import MAX_REGIONS, find_regions
from gradserve_server.engines.runner import RawMap
from gradserve_server.models.inputs import Prepared
from gradserve_server.models.outputs import Output
from gradserve_server.models.placement import Placement
from gradserve_server.models.plans import PICTURES

_BYTES_PER_VALUE = {"float32": 4, "uint8": 1}
_PICTURE_SIDE = 800
_BYTES_PER_PIXEL = {"png": 3, "jpeg": 1}  # For a picture of noise.
_BYTES_PER_REGION, _BYTES_PER_MAP = 48, 128
_OVER_THE_INPUT = Options()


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
    sample: Sequence[Prepared],
    options: Options,
    room: int | None,
) -> Map:
    """`room` is the bytes that the map may take, if it has to be kept small."""
    axes, is_picture = placement.axes(sample), options.format in PICTURES
    heatmap = over_input = None
    regions: tuple[Region, ...] = ()
    if options.regions or is_picture:
        over_input = placement.place(raw.heatmap, sample, _OVER_THE_INPUT, None) if axes else raw.heatmap
        most = None if room is None else max(room // (2 * _BYTES_PER_REGION), 1)
        regions = tuple(find_regions(over_input, options.regions)[:most]) if options.regions else ()
        if axes and (sent := placement.sent(sample)).encoded and sent.box:
            regions = tuple(_in_photo(region, over_input, sent.box) for region in regions)
    room = room and max(room - _BYTES_PER_MAP - len(regions) * _BYTES_PER_REGION, 4)
    if size := _BYTES_PER_VALUE.get(options.format):
        heatmap = placement.place(raw.heatmap, sample, options, room and room // size)
        heatmap = heatmap if options.format == "float32" else np.rint(heatmap * 255).astype(np.uint8)
    label, blank = output.label(raw.target), not raw.peak
    one = Map(heatmap, raw.target, label, raw.score, blank, placement.layer, placement.input, axes, regions)
    if not is_picture:
        return one
    sent = placement.sent(sample)
    side = _PICTURE_SIDE if room is None else min(math.isqrt(room // _BYTES_PER_PIXEL[options.format]), _PICTURE_SIDE)
    picture = draw(
        dataclasses.replace(one, heatmap=over_input),
        sent.original,
        box=sent.box,
        options=options,
        predicted=predicted,
        predicted_label=output.label(predicted),
        format=options.format,
        max_side=side,
    )
    return dataclasses.replace(one, picture=picture)


def _in_photo(region: Region, heatmap: Array, box: Box) -> Region:
    """An encoded image's map has the model's size, and covers `box` of the photo."""
    corner, scale = np.array([box.y, box.x]), np.divide([box.height, box.width], heatmap.shape)
    start, stop = np.floor(scale * region.start + 1e-9), np.ceil(scale * region.stop - 1e-9)
    peak = np.floor(np.add(region.peak, 0.5) * scale)
    start, stop, peak = (tuple((corner + point).astype(int).tolist()) for point in (start, stop, peak))
    return dataclasses.replace(region, start=start, stop=stop, peak=peak)
