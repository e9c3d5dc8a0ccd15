"""Reads each output off the graph: its task, its logits, and the layers that can explain it."""

import math
from dataclasses import dataclass

from gradserve_server.cam.tasks import (
    BINARY,
    CLASSIFICATION,
    MULTILABEL,
    REGRESSION,
    SEGMENTATION,
    Scoring,
    Task,
)
from gradserve_server.compiler.analysis import endings
from gradserve_server.compiler.analysis.analyse import Analysis
from gradserve_server.compiler.analysis.defaults import (
    before_scores,
    default_layer,
    layers_reaching,
    parallel_branch,
)
from gradserve_server.compiler.analysis.endings import Ending
from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.analysis.layouts import Axis, as_positions, size_of, sources_of
from gradserve_server.compiler.analysis.reach import Reach, trace_reach
from gradserve_server.errors import LoadError, suggest
from gradserve_server.settings import OutputSettings


@dataclass(frozen=True, eq=False)
class Output:
    """One of a model's outputs that can be explained."""

    name: str
    tensor: str
    """The output itself or, where that is sorted, the scores before sorting."""
    shape: tuple[int | None, ...]
    class_axis: int
    """Among the axes of `shape`."""
    ending: Ending
    scoring: Scoring
    layers: list[Layer]
    """Those whose positions get a gradient from it."""
    reaches: dict[str, Reach]
    score_kind: str
    """What a map's score is: "probability", "log-probability", "logit" or "value"."""
    default_layer: Layer
    """The best of `layers`, which the settings may overrule."""
    hidden_branch: Layer | None
    """The end of a branch beside the default layer, which its map leaves out."""


def read_output(
    analysis: Analysis, name: str, settings: OutputSettings, labels: tuple[str, ...]
) -> Output | None:
    """None if no feature map can explain it."""
    graph = analysis.traced.graph
    tensor = graph.outputs[analysis.traced.output_names.index(name)]
    if tensor not in analysis.layouts or not analysis.seen.dtypes[tensor].is_floating:
        return None
    tensor = endings.before_sorting(analysis, tensor)
    shape = analysis.seen.shapes[tensor][1:]
    class_axis, units = _class_axis(analysis, tensor)
    dense = math.prod(shape) > units
    ending = endings.read_ending(graph, tensor)
    if dense and ending.activation == "Tanh":  # A picture, whose pixels are meant to saturate.
        ending = Ending()

    logits = next(iter(ending.logits.values())) if ending.is_direct else tensor
    layers = layers_reaching(analysis, logits)
    reaches = trace_reach(analysis.walk, tensor)
    candidates = before_scores(analysis, layers, logits, units) if dense else layers
    default = default_layer(analysis, candidates, reaches, logits)
    if default is None:
        return None

    activation = (
        ending.activation
        if ending.is_direct or endings.is_probability(analysis, ending, tensor)
        else None
    )
    possible = _possible_tasks(analysis, tensor, ending, activation, len(labels))
    task = _chosen_task(settings, possible, units, dense)
    ranks_by_output = bool(ending.logits) and not ending.is_direct
    scoring = Scoring(task, units, activation, settings.threshold, dense, ranks_by_output)
    _check_settings(name, scoring, labels)

    open_shape: tuple[int | None, ...] = shape
    if dense and analysis.layers.open_sources:
        open_shape = tuple(size if axis == class_axis else None for axis, size in enumerate(shape))
    is_linear = not ending.logits and endings.is_affine(graph, tensor)
    return Output(
        name=name,
        tensor=tensor,
        shape=open_shape,
        class_axis=class_axis,
        ending=ending,
        scoring=scoring,
        layers=layers,
        reaches=reaches,
        score_kind=_score_kind(scoring, is_linear=is_linear),
        default_layer=default,
        hidden_branch=parallel_branch(analysis, candidates, default),
    )


def _chosen_task(settings: OutputSettings, possible: list[Task], units: int, dense: bool) -> Task:
    if settings.task is None:
        return possible[0]
    by_name = {task.name: task for task in possible}
    if settings.task not in by_name:
        where = " at each position" if dense else ""
        advice = suggest(settings.task, by_name)
        raise LoadError(f"An output of {units} units{where} cannot be {settings.task!r}. {advice}")
    return by_name[settings.task]


def _check_settings(name: str, scoring: Scoring, labels: tuple[str, ...]) -> None:
    if scoring.threshold != 0.5 and not scoring.has_threshold:
        raise LoadError(f"`threshold` is set, but output {name!r} is neither a sigmoid nor binary.")
    if labels and len(labels) != scoring.classes:
        message = f"Output {name!r} has {scoring.classes} classes but got {len(labels)} labels."
        if scoring.two_sided:
            message += " A single unit is two classes: name the negative one first."
        raise LoadError(message)


def _class_axis(analysis: Analysis, tensor: str) -> tuple[int, int]:
    """Returns the axis and its size. An output of positions alone has one class, on no axis."""
    shape = analysis.seen.shapes[tensor][1:]
    axes = analysis.layouts[tensor].axes[1:]
    positional = [
        _holds_positions(analysis, axis, is_last=place == len(axes) - 1)
        for place, axis in enumerate(axes)
    ]
    if (
        not any(positional) and sum(size > 1 for size in shape) > 1
    ):  # Behind a bottleneck: channels last.
        return len(shape) - 1, shape[-1]
    others = [place for place in range(len(shape)) if not positional[place]]
    if not others:
        return len(shape), 1
    place = max(others, key=lambda place: (shape[place] > 1, place))
    return place, shape[place]


def _holds_positions(analysis: Analysis, axis: Axis, *, is_last: bool) -> bool:
    """Before the last axis, cells that were upsampled or lost count too. In the last, they may be classes."""
    if axis and all(factor.source in analysis.layers.positions for factor in axis):
        return True
    if is_last or size_of(axis) == 1:
        return False
    return axis[0].lost or (
        axis[0].source in analysis.layers.positions and as_positions(axis) is not None
    )


def _possible_tasks(
    analysis: Analysis, tensor: str, ending: Ending, activation: str | None, labels: int
) -> list[Task]:
    """The tasks that an output could have, the likeliest first. `labels` is their number."""
    shape = analysis.seen.shapes[tensor][1:]
    _, units = _class_axis(analysis, tensor)
    names_two_classes = units == 1 and labels == 2
    if math.prod(shape) > units:
        axes = analysis.layouts[tensor].axes
        is_warped = len(shape) > 2 and any(factor.lost for axis in axes for factor in axis)
        per_position = is_warped or any(map(sources_of, axes))
        # A detector lists its scales end to end, and its sigmoids are boxes as well as scores.
        is_list = not per_position and any(node.op == "ConcatV2" for node in ending.tail)
        if (activation and not is_list) or (units > 1 and per_position) or names_two_classes:
            return [SEGMENTATION, REGRESSION]
        return [REGRESSION, SEGMENTATION]
    if units == 1:
        is_probability = activation == "Sigmoid" or (
            activation == "Softmax" and not ending.is_direct
        )
        return [BINARY, REGRESSION] if is_probability or names_two_classes else [REGRESSION, BINARY]
    if activation == "Sigmoid":
        return [MULTILABEL, CLASSIFICATION, REGRESSION]
    if shape == (units, 1) and not activation:  # One value for each step of a forecast.
        return [REGRESSION, CLASSIFICATION, MULTILABEL]
    return [CLASSIFICATION, MULTILABEL, REGRESSION]


def _score_kind(scoring: Scoring, *, is_linear: bool) -> str:
    if not scoring.task.has_classes:
        return "value"
    if scoring.activation:
        return "log-probability" if scoring.activation == "LogSoftmax" else "probability"
    return "logit" if is_linear else "value"
