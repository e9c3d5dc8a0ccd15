"""Chooses the layers to compare."""

import contextlib
import math
from collections.abc import Sequence

from gradserve import InvalidArgument
from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.cut import cut
from gradserve_server.compiler.graph.graph import producer
from gradserve_server.request.model import Model

_EARLIER_RESOLUTIONS = 2
_FINER = 1.5  # A convolution without padding trims a map's edges, which makes no new resolution.


def choose_layers(model: Model, names: Sequence[str]) -> list[Layer]:
    """Those named, or else the default layer and the last at each of the two resolutions before it."""
    output = model.default_output
    if output.scoring.dense:
        raise InvalidArgument(
            f"Output {output.name!r} has a prediction at each position, so there is no one score for deletion and "
            "insertion to follow. Only classifiers and regressions of a whole sample can be checked."
        )
    layers = list(dict.fromkeys(model.find_layer(output, name) for name in names)) or [
        output.default_layer
    ]
    for layer in layers:
        _refuse_meaningless(model, layer)
    with contextlib.suppress(InvalidArgument):  # A custom gradient bars the layers before it.
        while (
            not names
            and len(layers) <= _EARLIER_RESOLUTIONS
            and (finer := _finer(model, layers[-1]))
        ):
            cut(model.name, model.analysis, output, finer, model.device)
            layers.append(finer)
    return layers


def _refuse_meaningless(model: Model, layer: Layer) -> None:
    if not (layer.grid and layer.grid.sources):
        raise InvalidArgument(
            f"The positions of layer {layer.name!r} cannot be laid over an input, so its map does not say what to "
            "delete. Name another layer, or check a model that takes the transformed data as its input."
        )
    if model.analysis.facts[place := layer.grid.sources[0][0]].holds_ids:
        raise InvalidArgument(
            f"Input {model.inputs[place].name!r} holds tokens, which have no mean to stand in for a deleted one. "
            "Only series, images and volumes can be checked."
        )


def _finer(model: Model, later: Layer) -> Layer | None:
    graph, default = model.analysis.traced.graph, model.default_output.default_layer
    upstream, sources = graph.ancestors(later.tensors), default.grid.sources if default.grid else []
    finer = [
        layer
        for layer in reversed(model.analysis.layers.all)
        if layer.grid
        and layer.grid.sources == sources
        and layer.computes
        and layer in model.default_output.layers
        and producer(layer.tensors[-1]) in upstream
        and not model.analysis.layouts[layer.tensors[0]].is_input
        and _positions(layer) >= _FINER * _positions(later)
    ]
    alike = [layer for layer in finer if _positions(layer) == _positions(finer[0])]
    # A layer inside a residual block sees only part of what goes on to the output.
    entry = producer(graph.inputs[sources[0][0]])
    on_every_path = (
        layer for layer in alike if entry not in graph.ancestors(later.tensors, stop=layer.tensors)
    )
    return next(on_every_path, alike[0] if alike else None)


def _positions(layer: Layer) -> int:
    return math.prod(factor.size for factor in layer.grid.positions) if layer.grid else 0
