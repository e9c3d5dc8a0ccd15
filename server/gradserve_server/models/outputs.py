"""Reads each output off the graph: its task, its logits, and the layers that can explain it."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

from gradserve import InvalidArgument
from gradserve_server.cam.scores import TOP_CLASS, Scoring, Task
from gradserve_server.errors import LoadError, quote, suggest
from gradserve_server.graph import Graph, producer
from gradserve_server.models import presets
from gradserve_server.models.analysis import Analysis
from gradserve_server.models.defaults import default_layer, layers_reaching, parallel_branch
from gradserve_server.models.layers import RESHAPING_OPS, Layer
from gradserve_server.models.layouts import sources_of
from gradserve_server.settings import OutputSettings
from gradserve_server.text_files import read_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Activation:
    """A final softmax or sigmoid."""

    op: str
    logits: str
    result: str


@dataclass(eq=False)
class Output:
    name: str
    tensor: str
    shape: tuple[int | None, ...]
    class_axis: int
    """Among the axes of `shape`."""
    activation: Activation | None
    scoring: Scoring
    labels: tuple[str, ...]
    layers: set[Layer]
    default_layer: Layer
    default_target: int = TOP_CLASS

    def label(self, target: int) -> str | None:
        return self.labels[target] if self.labels and target >= 0 else None

    def find_target(self, model: str, target: int | str) -> int:
        classes = self.scoring.classes
        if not isinstance(target, str):
            if not 0 <= target < classes:
                raise InvalidArgument(f"Model {model!r} has the targets 0 to {classes - 1}, but got {target}.")
            return int(target)
        if not self.labels:
            raise InvalidArgument(
                f"Model {model!r} has no labels, but got the target {quote(target)}. "
                f"Send an index from 0 to {classes - 1}, or set `labels`."
            )
        if (count := self.labels.count(target)) == 1:
            return self.labels.index(target)
        if count:
            indices = [index for index, label in enumerate(self.labels) if label == target][:12]
            raise InvalidArgument(f"Model {model!r} gives the label {quote(target)} to {indices}. Send the index.")
        raise InvalidArgument(f"Model {model!r} has no label {quote(target)}. {suggest(target, self.labels)}")

    def check_layer(self, model: str, layer: Layer) -> Layer:
        if layer not in self.layers:
            raise InvalidArgument(
                f"No gradient flows from output {self.name!r} of model {model!r} to the positions of layer "
                f"{layer.name!r}, so its map would be blank. Try {self.default_layer.name!r}."
            )
        return layer


def read_output(model: str, analysis: Analysis, name: str, settings: OutputSettings, folder: Path) -> Output | None:
    """None if no feature map can explain it."""
    graph = analysis.traced.graph
    tensor = graph.outputs[analysis.traced.output_names.index(name)]
    shape = analysis.seen.shapes[tensor][1:]
    activation = _final_activation(graph, tensor)
    logits = activation.logits if activation else tensor
    class_axis, units = _class_axis(analysis, tensor)
    dense = math.prod(shape) > units
    layers = layers_reaching(analysis, logits) if analysis.seen.dtypes[tensor].is_floating else []
    if (default := default_layer(analysis, layers, logits, dense)) is None:
        return None
    kind = activation.op if activation else None
    scoring = Scoring(
        _task(settings.task, kind, units, dense, any(map(sources_of, analysis.layouts[tensor].axes))),
        units,
        kind,
        settings.threshold,
        dense,
    )
    if settings.threshold != 0.5 and not (scoring.two_sided or kind == "Sigmoid"):
        raise LoadError(f"`threshold` is set, but output {name!r} is neither a sigmoid nor binary.")
    labels = _read_labels(settings.labels, folder)
    if labels and len(labels) != scoring.classes:
        hint = " A single unit is two classes: name the negative one first." if scoring.two_sided else ""
        raise LoadError(f"Output {name!r} has {scoring.classes} classes but got {len(labels)} labels.{hint}")

    is_open = dense and bool(analysis.layers.open_sources)
    listed = tuple(None if is_open and axis != class_axis else size for axis, size in enumerate(shape))
    output = Output(name, tensor, listed, class_axis, activation, scoring, labels, set(layers), default)
    if settings.layer:
        output.default_layer = output.check_layer(model, analysis.layers.find(model, settings.layer))
    elif beside := parallel_branch(analysis, layers, default):
        message = "Model %r has parallel branches: by default its maps show %r and not %r. Choose with `layer`."
        log.warning(message, model, default.name, beside.name)
    if settings.default_target is not None:
        output.default_target = output.find_target(model, settings.default_target)
    return output


def _final_activation(graph: Graph, tensor: str) -> Activation | None:
    node = graph.nodes[producer(tensor := _before_reshaping(graph, tensor))]
    if node.op in ("Softmax", "LogSoftmax", "Sigmoid"):
        return Activation(node.op, node.input[0], tensor)
    # Keras writes some softmaxes out: exp(x - max(x)) / sum(exp(x - max(x))).
    if node.op == "RealDiv":
        top, bottom = (graph.nodes[producer(_before_reshaping(graph, one))] for one in node.input)
        if top.op == "Exp" and bottom.op == "Sum":
            shifted = graph.nodes[producer(top.input[0])]
            subtracts_max = shifted.op == "Sub" and graph.nodes[producer(shifted.input[1])].op == "Max"
            return Activation("Softmax", shifted.input[0] if subtracts_max else top.input[0], tensor)
    return None


def _before_reshaping(graph: Graph, tensor: str) -> str:
    while (node := graph.nodes[producer(tensor)]).op in RESHAPING_OPS:
        tensor = node.input[0]
    return tensor


def _class_axis(analysis: Analysis, tensor: str) -> tuple[int, int]:
    """Returns the axis and its size. An output of positions alone has one class, on no axis."""
    shape = analysis.seen.shapes[tensor][1:]
    axes = analysis.layouts[tensor].axes[1:] if tensor in analysis.layouts else ()
    positional = [bool(axis) and all(one.source in analysis.layers.positions for one in axis) for axis in axes]
    if not any(positional) and sum(size > 1 for size in shape) > 1:  # Behind a bottleneck: channels last.
        return len(shape) - 1, shape[-1]
    others = [place for place in range(len(shape)) if positional[place : place + 1] != [True]]
    if not others:
        return len(shape), 1
    place = max(others, key=lambda place: (shape[place] > 1, place))
    return place, shape[place]


def _task(declared: Task | None, activation: str | None, units: int, dense: bool, per_position: bool) -> Task:
    if dense:
        possible: list[Task] = ["segmentation", "regression"]
        possible = possible if activation or (units > 1 and per_position) else possible[::-1]
    elif units == 1:
        possible = ["binary", "regression"] if activation == "Sigmoid" else ["regression", "binary"]
    else:
        possible = ["classification", "multilabel", "regression"]
        possible = ["multilabel", "classification", "regression"] if activation == "Sigmoid" else possible
    if declared and declared not in possible:
        where = " at each position" if dense else ""
        raise LoadError(f"An output of {units} units{where} cannot be {declared!r}. {suggest(declared, possible)}")
    return declared or possible[0]


def _read_labels(labels: tuple[str, ...] | str | Path | None, folder: Path) -> tuple[str, ...]:
    if not isinstance(labels, str | Path):
        return labels or ()
    if labels == "imagenet":
        return presets.imagenet_labels()
    lines = read_text(folder / Path(labels).expanduser()).split("\n")
    if not (found := tuple(line.strip() for line in lines if line.strip())):
        raise LoadError(f"The labels file {str(labels)!r} is empty.")
    return found
