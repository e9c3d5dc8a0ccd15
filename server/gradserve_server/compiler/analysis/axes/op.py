"""What a rule is given: one op, and what is known of its operands."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradserve_server.compiler.analysis.layouts import (
    BATCH,
    Axis,
    Factor,
    Layout,
    as_positions,
    size_of,
    sources_of,
    unfollowed,
)
from gradserve_server.compiler.analysis.shapes import Observation
from gradserve_server.compiler.graph.graph import Graph, producer
from gradserve_server.compiler.graph.ops import Node
from gradserve_server.compiler.graph.shape_arithmetic import NotArithmetic, ShapeArithmetic
from gradserve_server.geometry import cells
from gradserve_server.geometry.cells import Cells, Move
from gradserve_server.geometry.formulas import (
    SHAPES,
    Evaluator,
    Formula,
    Number,
    UnknownPlace,
    call,
    only_at,
)


class Walk:
    """The state of one pass through a graph: the layouts so far, and the sizes at the trial shapes."""

    def __init__(self, graph: Graph, seen: Observation) -> None:
        self.graph = graph
        self.seen = seen
        self.trial = Evaluator(seen.sample_shapes)
        self.layouts = {
            tensor: self._input_layout(place) for place, tensor in enumerate(graph.inputs)
        }
        self.outputs_of: dict[str, list[int]] = {}
        """For each op on the inputs' values, the numbers of its outputs that are used."""
        for tensor in sorted(seen.shapes.keys() - self.layouts.keys()):
            name, _, number = tensor.rpartition(":")
            if name in graph.data_nodes:
                self.outputs_of.setdefault(name, []).append(int(number))
        self._arithmetic = ShapeArithmetic(graph, self._shape_of)

    def numbers(self, tensor: str, observed: Sequence[int]) -> list[Any]:
        """The values of an op's argument for any input, given those that it had at the trial shapes."""
        if producer(tensor) in self.graph.data_nodes:
            raise UnknownPlace
        if not self.seen.has_open_sizes:
            return list(observed)
        try:
            return self._arithmetic.value(tensor).ravel().tolist()
        except NotArithmetic:
            return [only_at(self.trial.shapes, value) for value in observed]

    def _input_layout(self, place: int) -> Layout:
        axes = [(Factor(self.seen.batch, BATCH),)]
        for axis, size in enumerate(self.seen.sample_shapes[place]):
            axes.append(
                (Factor(size, (place, axis), Formula(cells.of_input, (SHAPES, place, axis))),)
            )
        return Layout(tuple(axes))

    def _shape_of(self, tensor: str) -> list[Number]:
        if tensor not in self.layouts:
            raise NotArithmetic
        return [self._length_of(axis) for axis in self.layouts[tensor].axes]

    def _length_of(self, axis: Axis) -> Number:
        lengths: list[Number] = [1]
        for factor in axis:
            if factor.lost:
                lengths.append(only_at(self.trial.shapes, factor.size))
            elif factor.patches:
                tokens = factor.size - size_of(factor.patches)
                lengths.append(call(operator.add, tokens, self._length_of(factor.patches)))
            else:
                lengths.append(call(operator.floordiv, factor.length, factor.dilation))
        return functools.reduce(functools.partial(call, operator.mul), lengths)


@dataclass(frozen=True)
class Op:
    """A node, and which of its outputs a layout is wanted for."""

    node: Node
    index: int
    walk: Walk

    @property
    def shape(self) -> tuple[int, ...]:
        return self.walk.seen.shapes[f"{self.node.name}:{self.index}"]

    @property
    def operands(self) -> list[Layout | None]:
        """None for weights and constants."""
        return [self.walk.layouts.get(tensor) for tensor in self.node.input]

    @property
    def data(self) -> list[Layout]:
        return [layout for layout in self.operands if layout is not None]

    @property
    def axes(self) -> list[Axis]:
        """Those of the first operand that depends on the input."""
        return list(self.data[0].axes)

    @property
    def channel_axis(self) -> int:
        is_first = "data_format" in self.node.attr and self.node.attr["data_format"].s.startswith(
            b"NC"
        )
        return 1 if is_first else len(self.shape) - 1

    @property
    def position_axes(self) -> list[int]:
        """Of an op that works on images, such as a convolution."""
        return [place for place in range(1, len(self.shape)) if place != self.channel_axis]

    def observed(self, place: int) -> list[Any]:
        """The values that an argument had at the trial shapes."""
        tensor = self.node.input[place]
        if producer(tensor) in self.walk.graph.data_nodes:
            raise UnknownPlace
        return np.ravel(self.walk.seen.values[tensor]).tolist()

    def named_axes(self, place: int, rank: int) -> list[int]:
        """An argument that lists axes, with those counted from the end made positive."""
        return [axis % rank for axis in self.observed(place)]

    def numbers(self, place: int) -> list[Any]:
        """The values of an argument for any input."""
        return self.walk.numbers(self.node.input[place], self.observed(place))

    def cells(self, factor: Factor) -> Cells:
        """At the trial shapes."""
        return self.walk.trial.value(factor.cells)

    def moved(self, axis: Axis, size: int, move: Callable[..., Move], *arguments: Any) -> Axis:
        """The axis after one of `geometry.moves`. It is lost unless that gives the `size` that was observed."""
        length = size_of(axis)
        if size == length and self._leaves_alone(move, length, arguments):
            return axis
        factor = as_positions(axis)
        if factor is None:
            return unfollowed(axis, size)
        result = factor.moved(size, move, *arguments)
        try:
            is_right = self.cells(result).length == size * result.dilation
        except UnknownPlace:
            is_right = False
        return (result,) if is_right else unfollowed(axis, size)

    def layout(self, axes: Sequence[Axis], *, weighted: bool = False) -> Layout:
        """The output's layout. `weighted` says that the op applies weights at each position."""
        fitted = []
        for axis, size in zip(axes, self.shape, strict=True):
            fitted.append(axis if axis and size_of(axis) == size else unfollowed(axis, size))
        filtered_along = frozenset().union(*(layout.filtered_along for layout in self.data))
        if weighted:
            filtered_along = filtered_along.union(*map(sources_of, fitted))
        return Layout(
            tuple(fitted),
            frame=next((layout.frame for layout in self.data if layout.frame), None),
            filtered_along=filtered_along,
            is_input=not weighted and all(layout.is_input for layout in self.data),
        )

    def unknown(self) -> Layout:
        """The layout behind an op that may have moved anything anywhere."""
        axes: list[Axis] = [(Factor(size, lost=True),) for size in self.shape]
        if self.shape[:1] == (self.walk.seen.batch,):
            axes[0] = (Factor(self.walk.seen.batch, BATCH),)
        return self.layout(axes, weighted=True)

    def _leaves_alone(
        self, move: Callable[..., Move], length: int, arguments: tuple[Any, ...]
    ) -> bool:
        """Whether the move changes nothing, at this length or at any other that an input could give."""
        lengths = (length, 2 * length + 1) if self.walk.seen.has_open_sizes else (length,)
        if any(isinstance(argument, Formula) for argument in arguments):
            return False
        return all(move(each, *arguments)[:4] == (each, 0, 1, 0) for each in lengths)
