"""Replaces a conditional by the branch that it always takes, where fixed sizes settle that.

Keras's CenterCrop, for example, asks at each call whether the image is large enough.
"""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradserve_server.compiler.graph.flattening import with_branch
from gradserve_server.compiler.graph.graph import Graph, producer
from gradserve_server.compiler.graph.kinds import CONDITIONALS
from gradserve_server.compiler.graph.shape_arithmetic import NotArithmetic, ShapeArithmetic
from gradserve_server.geometry.formulas import SHAPES, Formula


def settle_conditionals(graph: Graph, inputs: list[tf.TensorSpec]) -> Graph:
    """Returns the graph without the conditionals that always go the same way on such inputs."""
    conditions = {}
    for name, node in graph.nodes.items():
        if node.op in CONDITIONALS and producer(node.input[0]) not in graph.data_nodes:
            conditions[name] = node.input[0]
    if not conditions:
        return graph

    shapes = _static_shapes(graph, inputs)
    arithmetic = ShapeArithmetic(graph, shape_of=lambda tensor: shapes[tensor])
    settled = graph
    for name, condition in conditions.items():
        branch = _branch_taken(arithmetic, condition)
        if branch and name in settled.nodes:
            settled = with_branch(settled, name, branch)
    if settled is graph:
        return graph

    # A branch may hold conditionals of its own, or settle the sizes that a later one asks about.
    weights = {name: weight for name, weight in graph.weights.items() if name in settled.nodes}
    return settle_conditionals(replace(settled, weights=weights), inputs)


def _branch_taken(arithmetic: ShapeArithmetic, condition: str) -> str | None:
    """Names the branch that a condition always chooses, or returns None if that is not known."""
    try:
        outcome = arithmetic.value(condition).item()
    except (NotArithmetic, KeyError, ValueError):
        return None
    if isinstance(outcome, Formula):
        return None
    return "then_branch" if outcome else "else_branch"


def _static_shapes(graph: Graph, inputs: list[tf.TensorSpec]) -> dict[str, list[Any]]:
    """Returns the shapes that the graph reads, by tensor. A size that can vary is a formula."""
    names = [node.input[0] for node in graph.nodes.values() if node.op == "Shape"]
    shapes: dict[str, list[Any]] = {}

    def record(*feeds: tf.Tensor) -> None:
        tensors = graph.replay(graph.input_feeds(feeds), names)
        for name, tensor in zip(names, tensors, strict=True):
            if tensor.shape.rank is not None:
                shapes[name] = [SHAPES if size is None else size for size in tensor.shape]

    tf.function(record, autograph=False).get_concrete_function(*inputs)
    return shapes
