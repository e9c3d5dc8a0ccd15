"""Turns a traced function into a `Graph`: calls inlined, half precision raised, weights copied."""

import copy
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from gradserve_server.compiler.graph.graph import Graph, producer
from gradserve_server.compiler.graph.library import Library, attribute_values, functions_called
from gradserve_server.compiler.graph.ops import Node
from gradserve_server.private.tensorflow import (
    CONTROL_FLOW_ATTRIBUTES,
    GRADIENT_ATTRIBUTE,
    function_body,
    is_private_attribute,
)

CUSTOM_GRADIENT = "_gradserve_custom_gradient"
"""The attribute that marks a node whose custom gradient was dropped."""

_CALL_OPS = {"PartitionedCall", "StatefulPartitionedCall"}
_KEPT_PRIVATE_ATTRIBUTES = CONTROL_FLOW_ATTRIBUTES | {CUSTOM_GRADIENT}
_HALF_TYPES = {tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum}
_FLOAT_TYPE = tf.float32.as_datatype_enum


def flatten(function: tf.types.experimental.ConcreteFunction, device: str) -> Graph:
    """Returns a function's graph, with a copy of its weights on `device`.

    They are copied so that training the model further cannot change an answer.
    """
    graph_def = function.graph.as_graph_def()
    library = {body.signature.name: body for body in graph_def.library.function}
    inliner = _Inliner(library, nodes={})
    inliner.add_nodes(graph_def.node, prefix="")

    # A function's placeholders are its arguments and then the tensors that it captured.
    placeholders = [tensor.name for tensor in function.inputs]
    input_count = len(placeholders) - len(function.captured_inputs)
    captures = zip(placeholders[input_count:], function.captured_inputs, strict=True)

    outputs = [tensor.name for tensor in function.outputs]
    graph = inliner.finish(placeholders[:input_count], outputs, weights={})
    _raise_half_precision(graph)

    variables = {id(variable.handle): variable for variable in function.variables}
    for placeholder, captured in captures:
        name = producer(placeholder)
        if name not in graph.nodes:
            continue
        variable = variables.get(id(captured))
        with tf.device(device):
            if variable is None:
                graph.weights[name] = _copy_tensor(captured)
            else:
                readers = graph.consumers.get(placeholder, [])
                graph.weights[name] = _copy_variable(captured, variable.dtype, readers)
    return graph


def with_branch(graph: Graph, conditional: str, branch: str) -> Graph:
    """Returns the graph with a conditional replaced by its "then_branch" or its "else_branch"."""
    node = graph.nodes[conditional]
    arguments = node.input[1:]  # The first operand is the condition.
    inliner = _Inliner(graph.library, copy.deepcopy(graph.nodes))
    inliner.add_call(conditional, node.attr[branch].func.name, arguments)
    return inliner.finish(graph.inputs, graph.outputs, graph.weights)


def raised_precision(dtype: tf.DType) -> tf.DType:
    """Returns the type that a tensor of `dtype` has after flattening."""
    return tf.as_dtype(_raised(dtype.as_datatype_enum))


class _Inliner:
    """A graph under construction, in which each call of a function becomes that function's ops."""

    def __init__(self, library: Library, nodes: dict[str, Node]) -> None:
        self._library = library
        self._nodes = nodes
        # For each argument and result of an inlined call, the tensor that stands for it.
        self._aliases: dict[str, str] = {}

    def add_nodes(self, originals: Iterable[Node], prefix: str) -> None:
        """Adds a copy of each node, with `prefix` before its name."""
        for original in originals:
            name = prefix + original.name
            operands = [prefix + tensor for tensor in _operands(original)]
            if original.op in _CALL_OPS:
                self.add_call(name, original.attr["f"].func.name, operands)
            else:
                self._nodes[name] = _copy_node(original, name, operands)

    def add_call(self, name: str, function: str, operands: list[str]) -> None:
        """Adds a function's ops in place of the node `name`."""
        callee = self._library[function]
        body, tensor_names = function_body(callee)
        self.add_nodes(body, prefix=f"{name}/")
        for argument, tensor in zip(callee.signature.input_arg, operands, strict=True):
            self._aliases[f"{name}/{argument.name}:0"] = tensor
        for index, result in enumerate(callee.signature.output_arg):
            returned = tensor_names[callee.ret[result.name]]
            self._aliases[f"{name}:{index}"] = f"{name}/{returned}"

    def finish(self, inputs: list[str], outputs: list[str], weights: dict[str, Any]) -> Graph:
        """Connects the inlined ops, and returns a graph of those that are needed."""
        for node in self._nodes.values():
            node.input[:] = [self._resolve(tensor) for tensor in node.input]
        outputs = [self._resolve(tensor) for tensor in outputs]
        nodes = _sorted_and_pruned(self._nodes, [*inputs, *outputs])
        library = functions_called(nodes.values(), self._library)
        return Graph(nodes, library, weights, inputs, outputs)

    def _resolve(self, tensor: str) -> str:
        while tensor in self._aliases:
            tensor = self._aliases[tensor]
        return tensor


def _operands(node: Node) -> list[str]:
    """Names a node's operands in full, as "node:index"."""
    operands = []
    for tensor in node.input:
        if tensor.startswith("^"):
            continue  # Control edges only order side effects, and inference needs none.
        if ":" not in tensor:
            tensor += ":0"
        operands.append(tensor)
    return operands


def _copy_node(original: Node, name: str, operands: list[str]) -> Node:
    """Copies a node without the attributes that tie it to the graph that it came from."""
    node = Node(name=name, op=original.op, input=operands)
    for key, value in original.attr.items():
        if key == GRADIENT_ATTRIBUTE:  # It names a Python closure over tensors of the old graph.
            node.attr[CUSTOM_GRADIENT].b = True
        elif not is_private_attribute(key) or key in _KEPT_PRIVATE_ATTRIBUTES:
            node.attr[key].CopyFrom(value)
    return node


def _sorted_and_pruned(nodes: dict[str, Node], tensors: list[str]) -> dict[str, Node]:
    """Keeps what `tensors` need, in the order traced wherever that is topological."""
    unsorted = Graph(nodes, library={}, weights={}, inputs=[], outputs=[])
    needed = unsorted.ancestors(tensors)
    ordered: dict[str, Node] = {}
    pending = [name for name in reversed(nodes) if name in needed]
    while pending:
        node = nodes[pending[-1]]
        missing = [name for name in map(producer, node.input) if name not in ordered]
        if missing:
            pending += missing
        else:
            ordered[pending.pop()] = node
    return ordered


def _raise_half_precision(graph: Graph) -> None:
    """Changes every 16-bit float in a graph's ops to float32.

    Mixed precision would flush small gradients to zero, and is slow on a CPU.
    """
    for value in attribute_values(graph.nodes.values(), graph.library):
        if value.type in _HALF_TYPES:
            value.type = _FLOAT_TYPE
        elif value.list.type:
            value.list.type[:] = [_raised(dtype) for dtype in value.list.type]
        elif value.tensor.dtype in _HALF_TYPES:
            array = tf.make_ndarray(value.tensor).astype("float32")
            value.tensor.CopyFrom(tf.make_tensor_proto(array))

    for body in graph.library.values():
        for argument in (*body.signature.input_arg, *body.signature.output_arg):
            argument.type = _raised(argument.type)
            for handle in argument.handle_data:
                handle.dtype = _raised(handle.dtype)
        for node in body.node_def:
            node.ClearField("experimental_type")


def _raised(datatype_enum: int) -> int:
    if datatype_enum in _HALF_TYPES:
        return _FLOAT_TYPE
    return datatype_enum


def _copy_tensor(tensor: tf.Tensor) -> tf.Tensor:
    """Copies a tensor to the current device. The handle of a lookup table is kept as it is."""
    if tensor.dtype == tf.resource:
        return tensor
    if tensor.dtype.as_datatype_enum in _HALF_TYPES:
        return tf.cast(tensor, tf.float32)
    return tf.identity(tensor)


def _copy_variable(handle: tf.Tensor, dtype: tf.DType, readers: list[Node]) -> Any:
    """Copies a variable. Where they can take one, it changes `readers` to read a plain tensor."""
    value = _copy_tensor(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
    if any(reader.op != "ReadVariableOp" for reader in readers):
        return tf.Variable(value, trainable=False)  # Loops and gathers take the handle itself.
    for reader in readers:
        reader.op = "Identity"
        reader.attr["T"].type = reader.attr["dtype"].type
        del reader.attr["dtype"]
    return value
