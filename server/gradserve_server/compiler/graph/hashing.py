"""Hashes a graph, alike in every process. Models' fingerprints depend on these exact bytes.

The names of nodes and functions are left out, since they depend on what was loaded earlier.
"""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tensorflow as tf

from gradserve_server.compiler.graph import tables
from gradserve_server.compiler.graph.library import Library, function_names, functions_called
from gradserve_server.compiler.graph.ops import Node
from gradserve_server.private.tensorflow import is_private_attribute


def hash_structure(nodes: Mapping[str, Node], library: Library, weights: Mapping[str, Any]) -> str:
    """Hashes the ops, their wiring and the weights' shapes."""
    digest = hashlib.sha256()
    node_lists = [list(nodes.values())]
    for body in functions_called(nodes.values(), library).values():
        node_lists.append(_function_as_nodes(body))
    for node_list in node_lists:
        for chunk in _serialize(node_list):
            digest.update(chunk)
    weight_shapes = [weights[name].shape for name in nodes if name in weights]
    digest.update(repr(weight_shapes).encode())
    return digest.hexdigest()


def hash_values(
    structure_digest: str,
    nodes: Mapping[str, Node],
    library: Library,
    weights: Mapping[str, Any],
) -> str:
    """Hashes the weights and what the lookup tables hold, on top of the structure."""
    digest = hashlib.sha256(structure_digest.encode())
    for name, node in nodes.items():
        if node.op in tables.MAKERS:
            value = tables.open_table(node)
        elif name in weights:
            value = weights[name]
        else:
            continue
        if value.dtype == tf.resource:
            readers = _readers(name, nodes.values(), library)
            digest.update(tables.contents(value, readers))
        else:
            digest.update(tables.as_bytes(value))
    return digest.hexdigest()


def _function_as_nodes(body: Any) -> list[Node]:
    """Returns a function's nodes, between stand-ins for its arguments and its results."""
    arguments = [Node(name=argument.name) for argument in body.signature.input_arg]
    results = [body.ret[result.name] for result in body.signature.output_arg]
    return [*arguments, *body.node_def, Node(op="Return", input=results)]


def _serialize(nodes: list[Node]) -> Iterator[bytes]:
    """Yields each node's op, operands and attributes. An operand is given by its node's index."""
    indices = {node.name: str(index) for index, node in enumerate(nodes)}
    for node in nodes:
        wiring = []
        for tensor in node.input:
            producer, *output = tensor.split(":")
            wiring.append((indices.get(producer), output))
        yield f"{node.op}{wiring}".encode()

        for key, value in sorted(node.attr.items()):
            if _is_stable(node, key, value):
                yield key.encode() + value.SerializeToString(deterministic=True)


def _is_stable(node: Node, key: str, value: Any) -> bool:
    """Whether an attribute has the same value each time that the model is loaded."""
    is_table_name = node.op in tables.MAKERS and key == "shared_name"
    is_function_name = value.func.name or value.list.func
    return not (is_table_name or is_function_name or is_private_attribute(key))


def _readers(handle: str, nodes: Collection[Node], library: Library) -> Iterator[Node]:
    """Yields the nodes that use a resource, inside loops and conditionals too.

    `handle` names the node that gives the resource.
    """
    for node in nodes:
        for index, tensor in enumerate(node.input):
            if tensor.partition(":")[0] != handle:
                continue
            yield node
            if node.op == "Identity":
                yield from _readers(node.name, nodes, library)
            for name in function_names(node):
                # A function's arguments are its caller's last inputs, since a conditional's first
                # input is its condition.
                body = library[name]
                argument = body.signature.input_arg[index - len(node.input)]
                yield from _readers(argument.name, body.node_def, library)
