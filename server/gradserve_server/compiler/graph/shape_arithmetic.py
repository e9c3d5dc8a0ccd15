"""Reads the sums that a graph does on shapes, such as where a centre crop begins, as formulas."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server.compiler.graph.graph import Graph, producer
from gradserve_server.compiler.graph.ops import Node
from gradserve_server.geometry.formulas import Formula, call


class NotArithmetic(Exception):
    """The tensor is computed by an op that is not known here."""


class ShapeArithmetic:
    """`shape_of` gives a tensor's shape, with a formula for each size that varies."""

    def __init__(self, graph: Graph, shape_of: Callable[[str], Sequence[Any]]) -> None:
        self._graph = graph
        self._shape_of = shape_of
        self._values: dict[str, Array] = {}

    def value(self, tensor: str) -> Array:
        """An array of numbers and formulas."""
        if tensor not in self._values:
            self._values[tensor] = np.asarray(
                self._read(self._graph.nodes[producer(tensor)]), object
            )
        return self._values[tensor]

    def _read(self, node: Node) -> Any:
        if node.op == "Const":
            return tf.make_ndarray(node.attr["value"].tensor)
        if node.op == "Shape":
            return self._shape_of(node.input[0])
        if node.op in _REARRANGEMENTS:
            return _REARRANGEMENTS[node.op](node, *map(self.value, node.input))
        function = _cast(node) if node.op == "Cast" else _ELEMENTWISE.get(node.op)
        if function is None:
            raise NotArithmetic
        each = np.frompyfunc(functools.partial(call, function), len(node.input), 1)
        return each(*map(self.value, node.input))


def strided_index(
    node: Node, begin: Sequence[Any], end: Sequence[Any], strides: Sequence[Any]
) -> list[Any]:
    """A StridedSlice's index as Python writes it: slices, whole numbers, None and `...`."""

    def masked(name: str, place: int) -> bool:
        return bool(node.attr[f"{name}_mask"].i >> place & 1)

    index: list[Any] = []
    for place, stride in enumerate(strides):
        if masked("ellipsis", place):
            index.append(...)
        elif masked("new_axis", place):
            index.append(None)
        elif masked("shrink_axis", place):
            index.append(begin[place])
        else:
            start = None if masked("begin", place) else begin[place]
            stop = None if masked("end", place) else end[place]
            index.append(slice(start, stop, stride))
    return index


def _cast(node: Node) -> Callable[[Any], Any]:
    dtype = tf.as_dtype(node.attr["DstT"].type)
    return int if dtype.is_integer else dtype.as_numpy_dtype


def _constant(array: Array) -> Any:
    if any(isinstance(value, Formula) for value in array.flat):
        raise NotArithmetic
    return array.tolist()


def _select(condition: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


def _sliced(node: Node, array: Array, *arguments: Array) -> Any:
    return array[tuple(strided_index(node, *map(_constant, arguments)))]


def _reduced(function: Callable[[Any, Any], Any], node: Node, array: Array, axes: Array) -> Any:
    if array.ndim != 1 or not array.size or not axes.size or node.attr["keep_dims"].b:
        raise NotArithmetic
    return functools.reduce(functools.partial(call, function), array)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Ceil": math.ceil,
    "Equal": operator.eq,
    "Floor": math.floor,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "LogicalAnd": operator.and_,
    "LogicalNot": operator.not_,
    "LogicalOr": operator.or_,
    "Maximum": max,
    "Minimum": min,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "NotEqual": operator.ne,
    "RealDiv": operator.truediv,
    "Round": round,
    "SelectV2": _select,
    "Sub": operator.sub,
}
_REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "All": functools.partial(_reduced, operator.and_),
    "Any": functools.partial(_reduced, operator.or_),
    "ConcatV2": lambda node, *arrays: np.concatenate(arrays[:-1], _constant(arrays[-1])),
    "GatherV2": lambda node, array, indices, axis: array.take(_constant(indices), _constant(axis)),
    "Identity": lambda node, array: array,
    "Pack": lambda node, *arrays: np.stack(arrays, node.attr["axis"].i),
    "Prod": functools.partial(_reduced, operator.mul),
    "Range": lambda node, *arguments: np.arange(*map(_constant, arguments)),
    "Reshape": lambda node, array, shape: array.reshape(_constant(shape)),
    "Squeeze": lambda node, array: array.squeeze(tuple(node.attr["squeeze_dims"].list.i) or None),
    "StridedSlice": _sliced,
}
