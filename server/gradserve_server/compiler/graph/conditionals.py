"""Replaces a conditional by the branch that it always takes, where the model's fixed sizes settle that."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradserve_server.compiler.graph.flattening import with_branch
from gradserve_server.compiler.graph.graph import Graph, producer
from gradserve_server.compiler.graph.kinds import CONDITIONALS
from gradserve_server.compiler.graph.shape_arithmetic import NotArithmetic, ShapeArithmetic
from gradserve_server.geometry.formulas import SHAPES, Formula


def settle_conditionals(graph: Graph, inputs: list[tf.TensorSpec]) -> Graph:
    """Keras's CenterCrop, for one, asks at each call whether the image is large enough."""
    tests = {
        name: node.input[0]
        for name, node in graph.nodes.items()
        if node.op in CONDITIONALS and producer(node.input[0]) not in graph.data_nodes
    }
    if not tests:
        return graph
    arithmetic = ShapeArithmetic(graph, _static_shapes(graph, inputs).__getitem__)
    settled = graph
    for name, test in tests.items():
        try:
            outcome = arithmetic.value(test).item()
        except (NotArithmetic, KeyError, ValueError):
            continue
        if not isinstance(outcome, Formula) and name in settled.nodes:
            settled = with_branch(settled, name, "then_branch" if outcome else "else_branch")
    if settled is graph:
        return graph
    weights = {name: weight for name, weight in graph.weights.items() if name in settled.nodes}
    return settle_conditionals(replace(settled, weights=weights), inputs)


def _static_shapes(graph: Graph, inputs: list[tf.TensorSpec]) -> dict[str, list[Any]]:
    """The shape of each tensor whose shape the graph reads. A size that can vary is a formula."""
    tensors = [node.input[0] for node in graph.nodes.values() if node.op == "Shape"]
    shapes: dict[str, list[Any]] = {}

    def record(*feeds: tf.Tensor) -> None:
        found = graph.replay(dict(zip(graph.inputs, feeds, strict=True)), tensors)
        for name, tensor in zip(tensors, found, strict=True):
            if tensor.shape.rank is not None:
                shapes[name] = [SHAPES if size is None else size for size in tensor.shape]

    tf.function(record, autograph=False).get_concrete_function(*inputs)
    return shapes
