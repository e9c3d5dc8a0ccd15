"""Reads how an output is made from logits, so that a map can skip the ops that saturate.

An output's *ending* is its last activation and the ops after that, which are its *tail*. To skip
the activation, the tail is replayed on the logits. Where that is not known to keep the output's
meaning, the output itself is differentiated.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server.compiler.analysis.analyse import Analysis
from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import Graph, producer
from gradserve_server.compiler.graph.ops import Node, copy_op

_ACTIVATIONS = {"LogSoftmax", "Sigmoid", "Softmax", "Tanh"}
# These do to logits what they do to probabilities: pick, move, add up or scale them.
_LINEAR = (kinds.PASSIVE - {"EuclideanNorm", "Prod"}) | {
    "Add",
    "AddN",
    "AddV2",
    "ConcatV2",
    "GatherV2",
    "Neg",
    "Sub",
}
# With one operand from the model, these keep its order but may flatten it.
_MONOTONIC = {"ClipByValue", "Exp", "Log", "Maximum", "Minimum", "Sqrt"}
_IN_A_TAIL = _LINEAR | _MONOTONIC | {"Mul", "Prod", "RealDiv"}
_WEIGHTS = (kinds.WEIGHTED - kinds.LOOPS) | {"GatherV2", "ResourceGather"}
_AFFINE = _LINEAR | _WEIGHTS | {"BatchToSpaceND", "BiasAdd", "FusedBatchNormV3", "Mul", "RealDiv"}
# These give some or all of their operand's values, unchanged.
_SELECTIONS = kinds.RESHAPES | {"ReverseV2", "Slice", "StridedSlice"}

# A tail is tried on logits that leave no doubt, once for each class if the tensors are small.
_SURE_LOGIT = 20.0
_VALUES_TRIED = 4_000_000
_FEWEST_CLASSES_TRIED = 8
_ROUNDING = 1e-3


class _Activation(NamedTuple):
    """One activation in the graph."""

    kind: str
    logits: str
    axes: str | None = None
    """For a softmax that is written out, the tensor that names the axes of its classes."""


@dataclass(frozen=True)
class Ending:
    """The last activation before an output, and the ops between the two.

    An ensemble has an activation for each member.
    """

    activation: str | None = None
    """Its kind. Sigmoids mixed with softmaxes count as "Sigmoid": they need not add up to 1."""
    logits: dict[str, str] = field(default_factory=dict)
    """For each activation's result, the tensor that it is computed from."""
    tail: tuple[Node, ...] = ()
    can_skip: bool = True
    """Whether the tail, replayed on the logits, is known to stand for the output."""

    @property
    def is_only_reshaped(self) -> bool:
        """Whether the output is one activation's result as it stands."""
        return len(self.logits) == 1 and all(node.op in kinds.RESHAPES for node in self.tail)

    @property
    def is_direct(self) -> bool:
        """Whether the logits rank the classes as the output does."""
        return self.is_only_reshaped and self.activation != "Tanh"

    def after(self, graph: Graph, layer: Sequence[str]) -> dict[str, str]:
        """Returns those of `logits` that a map of a layer's tensors can differentiate."""
        if not self.can_skip:
            return {}
        downstream = graph.descendants(layer)
        return {
            result: logits
            for result, logits in self.logits.items()
            if logits in layer or producer(logits) in downstream
        }


def read_ending(graph: Graph, output: str) -> Ending:
    """Finds an output's ending, which is empty unless every path back meets an activation.

    `verify` then decides whether the activations can be skipped.
    """
    found_kinds: set[str] = set()
    logits: dict[str, str] = {}
    tail: dict[str, Node] = {}
    pending = [output]
    while pending:
        tensor = pending.pop()
        node = graph.node_of(tensor)
        activation = _activation(graph, node)
        if activation:
            found_kinds.add(activation.kind)
            logits[tensor] = activation.logits
        elif node.name not in tail:
            operands = _tail_operands(graph, node)
            if not operands:
                return Ending()
            tail[node.name] = node
            pending += operands
    if found_kinds == {"Sigmoid", "Softmax"}:
        return Ending("Sigmoid", logits, tuple(tail.values()), can_skip=False)
    if len(found_kinds) != 1:
        return Ending()
    return Ending(found_kinds.pop(), logits, tuple(tail.values()))


def verify(analysis: Analysis, ending: Ending, output: str) -> Ending:
    """Returns the ending, with `can_skip` cleared unless its tail is known to suit logits."""
    if not ending.logits or ending.is_only_reshaped or not ending.can_skip:
        return ending
    can_skip = all(_suits_logits(analysis, ending, node, output) for node in ending.tail)
    if can_skip and ending.activation in ("LogSoftmax", "Softmax"):
        can_skip = _keeps_classes(_sure_outputs(analysis, ending, output))
    return replace(ending, can_skip=can_skip)


def on_logits(graph: Graph, node: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Builds an op of a tail as it applies to logits."""
    data = [
        operand
        for tensor, operand in zip(node.input, operands, strict=True)
        if producer(tensor) in graph.data_nodes
    ]
    if node.op in _MONOTONIC and len(data) == 1:
        return data
    if node.op == "Mul" and len(data) == 2:  # Probabilities multiply where their logarithms add.
        return [data[0] + data[1]]
    if node.op == "RealDiv" and len(data) == 2:  # It only brings their sum back to 1.
        return [data[0]]
    return copy_op(node, operands)


def is_probability(analysis: Analysis, ending: Ending, output: str) -> bool:
    """Whether the tail leaves probabilities as probabilities.

    A sigmoid times 100 is an age or a price, and so is a softmax's expected value.
    """
    if ending.activation not in ("Sigmoid", "Softmax"):
        return False
    if ending.is_direct:
        return True
    outputs = _sure_outputs(analysis, ending, output)
    in_range = outputs.min() >= -_ROUNDING and outputs.max() <= 1 + _ROUNDING
    spans_the_range = np.ptp(outputs, axis=0).max() > 0.9
    if not (in_range and spans_the_range):
        return False
    if ending.activation == "Sigmoid" or _keeps_classes(outputs):
        return True
    # Once a softmax is sure of its class, so is the probability of any set of its classes.
    return bool(np.minimum(outputs, 1 - outputs).max() < _ROUNDING)


def is_affine(graph: Graph, output: str) -> bool:
    """Whether an output is linear, as logits are."""
    return nonlinear_op(graph, output) is None


def nonlinear_op(graph: Graph, output: str) -> Node | None:
    """Finds an op that is not known to be linear, on any path from the last weights to `output`."""
    visited = set(graph.inputs)
    pending = [output]
    while pending:
        tensor = pending.pop()
        if tensor in visited:
            continue
        visited.add(tensor)
        node = graph.node_of(tensor)
        if node.op not in _AFFINE:
            return node
        operands = graph.data_inputs(node)
        applies_weights = node.op in _WEIGHTS and len(operands) == 1
        if node.op == "GatherV2" and node.input[0] in operands:
            pending.append(node.input[0])
        elif not applies_weights and not _is_mask(node):
            pending += operands
    return None


def before_sorting(analysis: Analysis, output: str) -> str:
    """Returns the scores in the order of their classes, if the output is only the best of them.

    Any other output is returned as it is.
    """
    graph = analysis.traced.graph
    node = graph.node_of(_before(graph, output, _SELECTIONS))
    is_negated = node.op == "Neg"
    if is_negated:
        node = graph.node_of(_before(graph, node.input[0], _SELECTIONS))
    if not (_sorts_classes(analysis, node) or _is_best_score(analysis, node, output)):
        return output
    scores = node.input[0]
    if not is_negated:
        return scores
    source = graph.node_of(scores)
    if source.op == "Neg":  # An ascending sort negates twice.
        return source.input[0]
    return output


def is_in_rank_order(analysis: Analysis, output: str) -> bool:
    """Whether an output is computed from sorted scores, so that its places are not classes."""
    graph = analysis.traced.graph
    tensor = _before(graph, output, _SELECTIONS | kinds.ELEMENTWISE | kinds.NORMALISERS)
    return _sorts_classes(analysis, graph.node_of(tensor))


def _sorts_classes(analysis: Analysis, node: Node) -> bool:
    """Whether a node is a top-k of class scores, or gathers those by their rank."""
    if node.op not in ("GatherNd", "GatherV2", "TopKV2"):
        return False
    if not _is_list_of_scores(analysis, node.input[0]):
        return False
    if node.op == "TopKV2":
        return True
    graph = analysis.traced.graph
    scores, indices = node.input[:2]
    choosers = graph.ancestors([indices], stop=[scores])
    return any(graph.nodes[name].op in ("ArgMax", "TopKV2") for name in choosers)


def _is_best_score(analysis: Analysis, node: Node, output: str) -> bool:
    """Whether a node takes the largest score, while another output says which class has it."""
    if node.op != "Max" or not _is_list_of_scores(analysis, node.input[0]):
        return False
    graph = analysis.traced.graph
    scores = _before(graph, node.input[0], {"Identity"})
    for sibling in graph.outputs:
        source = graph.node_of(_before(graph, sibling, kinds.RESHAPES | {"GatherV2"}))
        if sibling == output or source.op != "ArgMax":
            continue
        if _before(graph, source.input[0], {"Identity"}) == scores:
            return True
    return False


def _is_list_of_scores(analysis: Analysis, tensor: str) -> bool:
    """Whether a tensor is (batch, unit), and its units are not positions."""
    layout = analysis.layouts.get(tensor)
    if layout is None or len(layout.axes) != 2:
        return False
    return not any(factor.source or factor.lost for factor in layout.axes[1])


def _tail_operands(graph: Graph, node: Node) -> list[str]:
    """Returns the operands through which a tail goes on: none if the op cannot be part of one."""
    operands = graph.data_inputs(node)
    if node.op not in _IN_A_TAIL:
        return []
    if node.op == "GatherV2" and operands != [node.input[0]]:
        return []
    if node.op == "RealDiv" and node.input[0] not in operands:
        return []
    return operands


def _suits_logits(analysis: Analysis, ending: Ending, node: Node, output: str) -> bool:
    """Whether `on_logits` has a faithful counterpart for one op of a tail."""
    graph = analysis.traced.graph
    if node.op == "Prod":
        return False
    if len(graph.data_inputs(node)) < 2:
        return True
    if node.op == "Mul":
        return _multiplies_members(analysis, ending, node, output)
    if node.op == "RealDiv":
        numerator, denominator = node.input
        # Adding a constant, or taking the larger of it and the sum, guards against zero.
        total = graph.node_of(_before(graph, denominator, kinds.RESHAPES | {"AddV2", "Maximum"}))
        return total.op == "Sum" and total.input[0] == numerator
    return True


def _multiplies_members(analysis: Analysis, ending: Ending, node: Node, output: str) -> bool:
    """Whether a product joins an ensemble's probabilities, class by class.

    One that is then added up is a dot product of embeddings, or pooling by attention.
    """
    shapes = analysis.seen.shapes
    if math.prod(shapes[f"{node.name}:0"]) > math.prod(shapes[output]):
        return False
    left, right = node.input
    if ending.activation == "Softmax" and shapes[left] != shapes[right]:  # A gate on an expert.
        return False
    return is_probability(analysis, ending, output)


def _keeps_classes(outputs: Array) -> bool:
    """Whether a softmax's tail keeps its classes apart and treats them alike.

    `outputs` are those of `_sure_outputs`. A softmax depends only on the differences between its
    logits, so a slice or a weighted sum of the logits says nothing about the same of the softmax.
    """
    totals = outputs.sum(axis=1, dtype=np.float64)
    treats_alike = np.allclose(totals, totals[0], rtol=_ROUNDING)
    keeps_apart = np.abs(np.diff(outputs, axis=0)).max(axis=1) > _ROUNDING
    return bool(treats_alike and keeps_apart.all())


def _sure_outputs(analysis: Analysis, ending: Ending, output: str) -> Array:
    """Runs the tail with every activation sure of its answer. Returns (trial, output value).

    The softmaxes choose each of their classes in turn, and the sigmoids are all 0 and then all 1.
    """
    graph, seen = analysis.traced.graph, analysis.seen
    class_axes = {
        logits: _softmax_axis(analysis, result) for result, logits in ending.logits.items()
    }
    counts = [seen.shapes[logits][axis] for logits, axis in class_axes.items() if axis is not None]
    classes = max(counts, default=1)

    def run(chosen: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
        feeds = {
            tensor: tf.ones(seen.shapes[tensor], seen.dtypes[tensor]) for tensor in graph.inputs
        }
        for logits, axis in class_axes.items():
            shape = seen.shapes[logits]
            values = level
            if axis is not None:
                count = shape[axis]
                values = tf.one_hot(chosen * count // classes, count, _SURE_LOGIT, -_SURE_LOGIT)
                values = tf.reshape(values, [count] + [1] * (len(shape) - axis - 1))
            feeds[logits] = tf.cast(tf.broadcast_to(values, shape), seen.dtypes[logits])
        (result,) = graph.replay(feeds, [output])
        return tf.reshape(tf.cast(result, tf.float32), [-1])

    signature = (tf.TensorSpec([], tf.int32), tf.TensorSpec([]))
    function = tf.function(run, autograph=False).get_concrete_function(*signature)
    largest = max(math.prod(seen.shapes[tensor]) for tensor in (output, *class_axes))
    tried = min(classes, max(_FEWEST_CLASSES_TRIED, _VALUES_TRIED // largest))
    choices = np.linspace(0, classes - 1, tried).round().astype(np.int32)
    levels = [_SURE_LOGIT]
    if None in class_axes.values() or classes == 1:
        levels.append(-_SURE_LOGIT)
    trials = itertools.product(choices, levels)
    return np.stack([function(tf.constant(chosen), tf.constant(level)) for chosen, level in trials])


def _softmax_axis(analysis: Analysis, result: str) -> int | None:
    """Returns the axis of the logits that an activation normalises, or None if there is none."""
    graph, seen = analysis.traced.graph, analysis.seen
    activation = _activation(graph, graph.node_of(result))
    if activation is None or activation.kind not in ("LogSoftmax", "Softmax"):
        return None
    rank = len(seen.shapes[activation.logits])
    if activation.axes is None:
        return rank - 1
    return int(np.ravel(seen.values[activation.axes])[-1]) % rank


def _activation(graph: Graph, node: Node) -> _Activation | None:
    """Returns the activation that a node completes, if any."""
    if node.op in _ACTIVATIONS:
        return _Activation(node.op, node.input[0])
    if node.op != "RealDiv":
        return None
    # Keras writes some softmaxes out: exp(x - max(x)) / sum(exp(x - max(x))).
    numerator = graph.node_of(_before(graph, node.input[0], kinds.RESHAPES))
    denominator = graph.node_of(_before(graph, node.input[1], kinds.RESHAPES))
    if numerator.op != "Exp" or denominator.op != "Sum":
        return None
    logits = numerator.input[0]
    shift = graph.node_of(logits)
    if shift.op == "Sub" and graph.node_of(shift.input[1]).op == "Max":
        logits = shift.input[0]
    return _Activation("Softmax", logits, axes=denominator.input[1])


def _is_mask(node: Node) -> bool:
    """Whether a node turns booleans into numbers, as a masked mean does."""
    return node.op == "Cast" and node.attr["SrcT"].type == tf.bool.as_datatype_enum


def _before(graph: Graph, tensor: str, ops: Collection[str]) -> str:
    """Steps back from a tensor through any of `ops` that have one operand from the model."""
    while True:
        node = graph.node_of(tensor)
        operands = graph.data_inputs(node)
        if node.op not in ops or len(operands) != 1:
            return tensor
        tensor = operands[0]
