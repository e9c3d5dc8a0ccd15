"""A model as one flat list of TensorFlow ops, any part of which can be replayed into a new function."""

import copy
import hashlib
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from gradserve_server.compiler.graph import tables
from gradserve_server.compiler.graph.ops import Node, copy_op, with_portable_gradient

Library = dict[str, Any]
"""FunctionDefs by name: the bodies of loops and conditionals."""
Builder = Callable[[Node, list[tf.Tensor]], Sequence[tf.Tensor]]
"""Adds ops that compute a node's outputs from its operands."""

_serial_numbers = itertools.count()
_READS_ONLY_SHAPE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}


def producer(tensor: str) -> str:
    return tensor.rpartition(":")[0]


def functions_called(nodes: Iterable[Node], library: Library) -> Library:
    called: Library = {}
    for node in nodes:
        for name in _function_names(node):
            if name in library and name not in called:
                called |= {name: library[name]} | functions_called(library[name].node_def, library)
    return called


def _function_names(node: Node) -> list[str]:
    functions = [
        function
        for _, value in sorted(node.attr.items())
        for function in (value.func, *value.list.func)
    ]
    return [function.name for function in functions if function.name]


def attributes(nodes: Iterable[Node], library: Library) -> list[Any]:
    every_node = [*nodes, *(node for body in library.values() for node in body.node_def)]
    return [value for node in every_node for value in node.attr.values()]


@dataclass(frozen=True)
class Graph:
    """Nodes come in topological order, without control edges. A tensor is named "node:index"."""

    nodes: dict[str, Node]
    library: Library
    weights: dict[str, Any]
    """The value of each placeholder that is not an input: a tensor, an array or a variable."""
    inputs: list[str]
    outputs: list[str]

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            for tensor in node.input:
                found.setdefault(tensor, []).append(node)
        return found

    @cached_property
    def data_nodes(self) -> set[str]:
        """Nodes that depend on the inputs' values, and not merely on their shapes."""
        return self.descendants(self.inputs, lambda node: node.op not in _READS_ONLY_SHAPE) | {
            producer(tensor) for tensor in self.inputs
        }

    def data_inputs(self, node: Node) -> list[str]:
        return [tensor for tensor in node.input if producer(tensor) in self.data_nodes]

    def ancestors(self, tensors: Iterable[str], stop: Collection[str] = ()) -> set[str]:
        """The nodes that must run to give `tensors` when those in `stop` are known."""
        found: set[str] = set()
        pending = list(tensors)
        while pending:
            tensor = pending.pop()
            if tensor not in stop and (name := producer(tensor)) not in found:
                found.add(name)
                pending.extend(self.nodes[name].input)
        return found

    def descendants(
        self, tensors: Iterable[str], through: Callable[[Node], bool] | None = None
    ) -> set[str]:
        sources, found = set(tensors), set[str]()
        for name, node in self.nodes.items():
            fed = any(tensor in sources or producer(tensor) in found for tensor in node.input)
            if fed and (through is None or through(node)):
                found.add(name)
        return found

    def replay(
        self, feeds: Mapping[str, tf.Tensor], fetches: Sequence[str], build: Builder = copy_op
    ) -> list[tf.Tensor]:
        """Adds the ops between `feeds` and `fetches` to the function being traced."""
        needed = self.ancestors(fetches, stop=feeds)
        nodes = [node for name, node in self.nodes.items() if name in needed]
        if functions := functions_called(nodes, self.library):
            nodes = _import_functions(nodes, functions)
        values = dict(feeds)
        for node in nodes:
            results: Sequence[tf.Tensor]
            if node.name in self.weights:
                weight = self.weights[node.name]
                results = [
                    tf.identity(
                        _watched_handle(weight) if isinstance(weight, tf.Variable) else weight
                    )
                ]
            else:
                results = build(node, [values[tensor] for tensor in node.input])
            for index, result in enumerate(results):
                values.setdefault(f"{node.name}:{index}", result)
        return [values[tensor] for tensor in fetches]

    @cached_property
    def with_constants_as_weights(self) -> "Graph":
        """Statistics and frozen weights are constants, but differ between two trainings as weights do."""
        nodes, weights = dict(self.nodes), dict(self.weights)
        for name, node in self.nodes.items():
            value = node.attr["value"].tensor if node.op == "Const" else None
            if value and value.dtype == tf.float32 and value.tensor_shape.dim:
                nodes[name], weights[name] = (
                    Node(name=name, op="Placeholder"),
                    tf.make_ndarray(value),
                )
        return replace(
            self, nodes=nodes, weights={name: weights[name] for name in nodes if name in weights}
        )

    def replace_weights(self, equal: Mapping[str, tf.Tensor]) -> None:
        """Puts tensors of the same values in their places."""
        for graph in (self, self.with_constants_as_weights):
            graph.weights.update(equal)

    def places(self, tensors: Iterable[str]) -> list[tuple[int, str]]:
        """Says which tensors these are without their names, which depend on what was loaded earlier."""
        order = {name: place for place, name in enumerate(self.nodes)}
        return [(order[producer(tensor)], tensor.rpartition(":")[2]) for tensor in tensors]

    @cached_property
    def digest(self) -> str:
        """A hash of the structure, the weights and what the lookup tables hold."""
        digest = hashlib.sha256(self.structure_digest.encode())
        for name, node in self.nodes.items():
            if node.op in tables.MAKERS:
                digest.update(tables.contents(tables.open_table(node), self._readers(name)))
            elif name not in self.weights:
                continue
            elif self.weights[name].dtype == tf.resource:
                digest.update(tables.contents(self.weights[name], self._readers(name)))
            else:
                digest.update(tables.as_bytes(self.weights[name]))
        return digest.hexdigest()

    def _readers(self, name: str) -> Iterator[Node]:
        return _readers(name, self.nodes.values(), self.library)

    @cached_property
    def structure_digest(self) -> str:
        """A hash of ops, wiring and the weights' shapes. It ignores names, which depend on what was loaded earlier."""
        digest = hashlib.sha256()
        _hash_nodes(digest.update, list(self.nodes.values()))
        for body in functions_called(self.nodes.values(), self.library).values():
            results = Node(
                op="Return", input=[body.ret[result.name] for result in body.signature.output_arg]
            )
            arguments = [Node(name=argument.name) for argument in body.signature.input_arg]
            _hash_nodes(digest.update, [*arguments, *body.node_def, results])
        digest.update(
            repr([self.weights[name].shape for name in self.nodes if name in self.weights]).encode()
        )
        return digest.hexdigest()


def _readers(handle: str, nodes: Collection[Node], library: Library) -> Iterator[Node]:
    """The nodes that use the resource which the node named `handle` gives, inside loops and conditionals too."""
    for node in nodes:
        for place, tensor in enumerate(node.input):
            if tensor.partition(":")[0] != handle:
                continue
            yield node
            if node.op == "Identity":
                yield from _readers(node.name, nodes, library)
            for name in _function_names(node):
                # A function's arguments are its caller's last inputs. A conditional's first is its condition.
                body = library[name]
                argument = body.signature.input_arg[place - len(node.input)]
                yield from _readers(argument.name, body.node_def, library)


def _hash_nodes(update: Callable[[bytes], None], nodes: list[Node]) -> None:
    places = {node.name: str(place) for place, node in enumerate(nodes)}
    for node in nodes:
        wiring = [(places.get(name.split(":")[0]), name.split(":")[1:]) for name in node.input]
        update(f"{node.op}{wiring}".encode())
        for key, value in sorted(node.attr.items()):
            if (
                node.op in tables.MAKERS and key == "shared_name"
            ):  # TensorFlow makes it unique for each load.
                continue
            if not (key.startswith("_") or value.func.name or value.list.func):
                update(key.encode() + value.SerializeToString(deterministic=True))


def _import_functions(nodes: list[Node], library: Library) -> list[Node]:
    """Gives the function being traced its own copies of loop bodies. Returns nodes that call those.

    TensorFlow drops a body with the trace that made it, and crashes if it is called afterwards. It also
    rewrites a body to differentiate it, under a name that a second trace would clash with.
    """
    nodes, library = copy.deepcopy((nodes, library))
    names = {name: f"gradserve_function_{next(_serial_numbers)}" for name in library}
    for value in attributes(nodes, library):
        for function in (value.func, *value.list.func):
            if function.name in names:
                function.name = names[function.name]
    for name, body in library.items():
        body.signature.name = names[name]
        for node in body.node_def:
            node.CopyFrom(with_portable_gradient(node))
        context.context().add_function_def(body)
        weakref.finalize(
            tf.compat.v1.get_default_graph(), context.remove_function, names[name]
        ).atexit = False
    tf.graph_util.import_graph_def(tf.compat.v1.GraphDef(library={"function": library.values()}))
    return nodes


def _watched_handle(variable: tf.Variable) -> tf.Tensor:
    variable.read_value()  # Registers the variable with the function, so that it can be frozen later.
    return variable.handle
