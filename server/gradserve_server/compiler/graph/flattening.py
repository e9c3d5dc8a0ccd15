"""Turns a traced function into a `Graph`: calls inlined, half precision raised, weights copied."""

import copy
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph_def

from gradserve_server.compiler.graph.graph import (
    Graph,
    Library,
    attributes,
    functions_called,
    producer,
)
from gradserve_server.compiler.graph.ops import Node

CUSTOM_GRADIENT = "_gradserve_custom_gradient"
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_KEPT_PRIVATE_ATTRIBUTES = {"_lower_using_switch_merge", "_num_original_outputs", CUSTOM_GRADIENT}
_HALVES = {tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum}
_FLOAT = tf.float32.as_datatype_enum


def flatten(function: tf.types.experimental.ConcreteFunction, device: str) -> Graph:
    """Weights are snapshots on `device`, so training the model further cannot change an answer."""
    definition = function.graph.as_graph_def()
    library = {body.signature.name: body for body in definition.library.function}
    nodes: dict[str, Node] = {}
    aliases: dict[str, str] = {}
    _inline(definition.node, "", library, nodes, aliases)

    _rewire(nodes, aliases)
    placeholders = [tensor.name for tensor in function.inputs]
    inputs = placeholders[: len(placeholders) - len(function.captured_inputs)]
    outputs = [_resolved(tensor.name, aliases) for tensor in function.outputs]
    nodes = _sorted_and_pruned(nodes, [*inputs, *outputs])
    library = functions_called(nodes.values(), library)
    _raise_half_precision(nodes.values(), library)

    graph = Graph(nodes, library, {}, inputs, outputs)
    variables = {id(variable.handle): variable for variable in function.variables}
    for placeholder, value in zip(
        placeholders[len(inputs) :], function.captured_inputs, strict=True
    ):
        if producer(placeholder) in nodes:
            with tf.device(device):
                weight = _snapshot(
                    value, variables.get(id(value)), graph.consumers.get(placeholder, [])
                )
            graph.weights[producer(placeholder)] = weight
    return graph


def with_branch(graph: Graph, conditional: str, branch: str) -> Graph:
    """The graph with one branch of a conditional in its place."""
    node = graph.nodes[conditional]
    nodes = copy.deepcopy(graph.nodes)
    aliases: dict[str, str] = {}
    _inline_call(
        conditional, node.attr[branch].func.name, node.input[1:], graph.library, nodes, aliases
    )
    _rewire(nodes, aliases)
    outputs = [_resolved(tensor, aliases) for tensor in graph.outputs]
    nodes = _sorted_and_pruned(nodes, [*graph.inputs, *outputs])
    return Graph(
        nodes, functions_called(nodes.values(), graph.library), graph.weights, graph.inputs, outputs
    )


def _resolved(tensor: str, aliases: dict[str, str]) -> str:
    while tensor in aliases:
        tensor = aliases[tensor]
    return tensor


def _rewire(nodes: dict[str, Node], aliases: dict[str, str]) -> None:
    for node in nodes.values():
        node.input[:] = [_resolved(tensor, aliases) for tensor in node.input]


def _inline_call(
    name: str,
    function: str,
    inputs: list[str],
    library: Library,
    nodes: dict[str, Node],
    aliases: dict[str, str],
) -> None:
    """Adds a function's ops under `name`, and notes which tensors stand for its arguments and results."""
    callee = library[function]
    body, tensor_names = function_def_to_graph_def(callee, include_library_functions=False)
    _inline(body.node, f"{name}/", library, nodes, aliases)
    for argument, tensor in zip(callee.signature.input_arg, inputs, strict=True):
        aliases[f"{name}/{argument.name}:0"] = tensor
    for index, result in enumerate(callee.signature.output_arg):
        aliases[f"{name}:{index}"] = f"{name}/{tensor_names[callee.ret[result.name]]}"


def _inline(
    source: Iterable[Node],
    prefix: str,
    library: Library,
    nodes: dict[str, Node],
    aliases: dict[str, str],
) -> None:
    for original in source:
        name = prefix + original.name
        # Control edges only order side effects, and inference needs none.
        inputs = [
            prefix + (one if ":" in one else f"{one}:0") for one in original.input if one[0] != "^"
        ]
        if original.op in _CALLS:
            _inline_call(name, original.attr["f"].func.name, inputs, library, nodes, aliases)
            continue
        node = nodes[name] = Node(name=name, op=original.op, input=inputs)
        for key, value in original.attr.items():
            if key == "_gradient_op_type":  # Names a Python closure over tensors of the old graph.
                node.attr[CUSTOM_GRADIENT].b = True
            elif not key.startswith("_") or key in _KEPT_PRIVATE_ATTRIBUTES:
                node.attr[key].CopyFrom(value)


def _sorted_and_pruned(nodes: dict[str, Node], tensors: list[str]) -> dict[str, Node]:
    """Keeps what `tensors` need, in the order traced wherever that is topological."""
    needed = Graph(nodes, {}, {}, [], []).ancestors(tensors)
    ordered: dict[str, Node] = {}
    pending = [name for name in reversed(nodes) if name in needed]
    while pending:
        node = nodes[pending[-1]]
        if missing := [name for name in map(producer, node.input) if name not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = node
    return ordered


def _raise_half_precision(nodes: Iterable[Node], library: Library) -> None:
    """Mixed precision would flush small gradients to zero, and is slow on a CPU."""
    for value in attributes(nodes, library):
        if value.type in _HALVES:
            value.type = _FLOAT
        elif value.list.type:
            value.list.type[:] = [
                _FLOAT if dtype in _HALVES else dtype for dtype in value.list.type
            ]
        elif value.tensor.dtype in _HALVES:
            value.tensor.CopyFrom(
                tf.make_tensor_proto(tf.make_ndarray(value.tensor).astype("float32"))
            )
    for body in library.values():
        for argument in (*body.signature.input_arg, *body.signature.output_arg):
            argument.type = _FLOAT if argument.type in _HALVES else argument.type
            for handle in argument.handle_data:
                handle.dtype = _FLOAT if handle.dtype in _HALVES else handle.dtype
        for node in body.node_def:
            node.ClearField("experimental_type")


def _snapshot(captured: tf.Tensor, variable: tf.Variable | None, readers: list[Node]) -> Any:
    if variable is None and captured.dtype == tf.resource:  # A lookup table.
        return captured
    value = (
        captured
        if variable is None
        else tf.raw_ops.ReadVariableOp(resource=captured, dtype=variable.dtype)
    )
    value = (
        tf.cast(value, tf.float32)
        if value.dtype.as_datatype_enum in _HALVES
        else tf.identity(value)
    )
    if variable is None:
        return value
    if any(
        reader.op != "ReadVariableOp" for reader in readers
    ):  # Loops and gathers take the handle itself.
        return tf.Variable(value, trainable=False)
    for reader in readers:
        reader.op = "Identity"
        reader.attr["T"].type = reader.attr["dtype"].type
        del reader.attr["dtype"]
    return value
