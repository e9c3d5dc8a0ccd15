"""Reads how an output is made from logits, so that a map can skip the ops that saturate."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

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
_AFFINE = _LINEAR | kinds.WEIGHTED | {"BiasAdd", "FusedBatchNormV3", "Mul", "RealDiv"}
_NEARLY_SURE = 0.999


@dataclass(frozen=True)
class Ending:
    """The last activation before an output, and the ops between the two. An ensemble has one for each member."""

    activation: str | None = None
    logits: dict[str, str] = field(default_factory=dict)
    """For each activation's result, the tensor that it is computed from."""
    tail: tuple[Node, ...] = ()

    @property
    def is_direct(self) -> bool:
        """Whether the output is one activation's result as it stands, so that its logits rank the classes."""
        only_reshaped = all(node.op in kinds.RESHAPES for node in self.tail)
        return len(self.logits) == 1 and only_reshaped and self.activation != "Tanh"

    def after(self, graph: Graph, layer: Sequence[str]) -> dict[str, str]:
        """Those of `logits` that are computed from a layer's tensors."""
        downstream = graph.descendants(layer)
        return {
            result: logits
            for result, logits in self.logits.items()
            if logits in layer or producer(logits) in downstream
        }


def read_ending(graph: Graph, output: str) -> Ending:
    """It has no activation unless every path back from the output meets one, and all of one kind."""
    activations: set[str] = set()
    logits: dict[str, str] = {}
    tail: dict[str, Node] = {}
    pending = [output]
    while pending:
        tensor = pending.pop()
        node = graph.nodes[producer(tensor)]
        if found := _activation(graph, node):
            activations.add(found[0])
            logits[tensor] = found[1]
        elif node.name not in tail:
            operands = _followed_operands(graph, node)
            if not operands:
                return Ending()
            tail[node.name] = node
            pending += operands
    if len(activations) != 1:
        return Ending()
    return Ending(activations.pop(), logits, tuple(tail.values()))


def on_logits(graph: Graph, node: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Builds an op of a tail as it applies to logits."""
    data = [
        place for place, tensor in enumerate(node.input) if producer(tensor) in graph.data_nodes
    ]
    if node.op in _MONOTONIC and len(data) == 1:
        return [operands[data[0]]]
    if node.op == "Mul" and len(data) == 2:  # Probabilities multiply where their logarithms add.
        return [operands[0] + operands[1]]
    if node.op == "RealDiv" and len(data) == 2:  # It only brings their sum back to 1.
        return [operands[0]]
    return copy_op(node, operands)


def is_probability(analysis: Analysis, ending: Ending, output: str) -> bool:
    """Whether the tail leaves probabilities as probabilities. A sigmoid times 100 is an age or a price."""
    if ending.activation not in ("Sigmoid", "Softmax"):
        return False
    if ending.is_direct:
        return True
    graph, seen = analysis.traced.graph, analysis.seen

    def run(level: tf.Tensor) -> tf.Tensor:
        feeds = {
            tensor: tf.ones(seen.shapes[tensor], seen.dtypes[tensor]) for tensor in graph.inputs
        }
        for tensor in ending.logits:
            feeds[tensor] = tf.fill(seen.shapes[tensor], tf.cast(level, seen.dtypes[tensor]))
        return graph.replay(feeds, [output])[0]

    function = tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec([]))
    low, high = (function(tf.constant(level)).numpy() for level in (1 - _NEARLY_SURE, _NEARLY_SURE))
    in_range = min(low.min(), high.min()) >= 0 and max(low.max(), high.max()) <= 1
    return bool(in_range and (ending.activation == "Softmax" or np.abs(high - low).max() > 0.9))


def is_affine(graph: Graph, output: str) -> bool:
    """Whether an output without an activation ends in weights, sums or pooling, as logits do."""
    return graph.nodes[producer(_before_reshaping(graph, output))].op in _AFFINE


def before_sorting(analysis: Analysis, output: str) -> str:
    """The scores in the order of their classes, where the output is only the best of them. Otherwise the output."""
    graph = analysis.traced.graph
    tensor = output
    while True:
        node = graph.nodes[producer(tensor)]
        operands = graph.data_inputs(node)
        if _sorts_classes(analysis, node):
            source = graph.nodes[producer(operands[0])]
            return (
                source.input[0] if source.op == "Neg" else operands[0]
            )  # An ascending sort negates twice.
        is_unweighted = node.op in kinds.PASSIVE | kinds.ELEMENTWISE | kinds.NORMALISERS
        if len(operands) != 1 or not is_unweighted:
            return output
        tensor = operands[0]


def _sorts_classes(analysis: Analysis, node: Node) -> bool:
    graph = analysis.traced.graph
    layout = analysis.layouts.get(node.input[0]) if node.input else None
    if (
        layout is None
        or len(layout.axes) != 2
        or any(factor.source or factor.lost for factor in layout.axes[1])
    ):
        return False
    if node.op in ("GatherV2", "GatherNd"):
        choosers = (
            graph.nodes[name] for name in graph.ancestors(node.input[1:2], stop=node.input[:1])
        )
        return any(chooser.op in ("ArgMax", "TopKV2") for chooser in choosers)
    return node.op in ("Max", "TopKV2")


def _followed_operands(graph: Graph, node: Node) -> list[str]:
    """The operands through which a tail goes on. There are none if the op cannot be part of one."""
    operands = graph.data_inputs(node)
    if node.op in ("GatherV2", "RealDiv"):
        is_first = operands[:1] == [node.input[0]] and (node.op == "RealDiv" or len(operands) == 1)
        return operands[:1] if is_first else []
    return operands if node.op in _LINEAR or node.op in _MONOTONIC or node.op == "Mul" else []


def _activation(graph: Graph, node: Node) -> tuple[str, str] | None:
    """The kind of activation that a node completes, and its logits."""
    if node.op in _ACTIVATIONS:
        return node.op, node.input[0]
    # Keras writes some softmaxes out: exp(x - max(x)) / sum(exp(x - max(x))).
    if node.op == "RealDiv":
        top, bottom = (
            graph.nodes[producer(_before_reshaping(graph, tensor))] for tensor in node.input
        )
        if top.op == "Exp" and bottom.op == "Sum":
            shifted = graph.nodes[producer(top.input[0])]
            subtracts_max = (
                shifted.op == "Sub" and graph.nodes[producer(shifted.input[1])].op == "Max"
            )
            return "Softmax", shifted.input[0] if subtracts_max else top.input[0]
    return None


def _before_reshaping(graph: Graph, tensor: str) -> str:
    while graph.nodes[producer(tensor)].op in kinds.RESHAPES:
        tensor = graph.nodes[producer(tensor)].input[0]
    return tensor
