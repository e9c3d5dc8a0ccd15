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
    """One pass through a graph: the layouts so far, and the sizes at the trial shapes."""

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
        """Returns an argument's values for any input, given those at the trial shapes."""
        if producer(tensor) in self.graph.data_nodes:
            raise UnknownPlace
        if not self.seen.has_open_sizes:
            return list(observed)
        try:
            return self._arithmetic.value(tensor).ravel().tolist()
        except NotArithmetic:
            return [only_at(self.trial.shapes, value) for value in observed]

    def _input_layout(self, place: int) -> Layout:
        """Returns an input's layout, in which each axis is its own source."""
        axes = [(Factor(self.seen.batch, BATCH),)]
        for axis, size in enumerate(self.seen.sample_shapes[place]):
            steps = Formula(cells.of_input, (SHAPES, place, axis))
            axes.append((Factor(size, (place, axis), steps),))
        return Layout(tuple(axes))

    def _shape_of(self, tensor: str) -> list[Number]:
        """Returns a tensor's shape for any input."""
        if tensor not in self.layouts:
            raise NotArithmetic
        return [self._length_of(axis) for axis in self.layouts[tensor].axes]

    def _length_of(self, axis: Axis) -> Number:
        """Returns an axis's length for any input."""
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
        """The result's shape, at the trial shapes."""
        return self.walk.seen.shapes[f"{self.node.name}:{self.index}"]

    @property
    def operands(self) -> list[Layout | None]:
        """The layout of each operand, with None for weights and constants."""
        return [self.walk.layouts.get(tensor) for tensor in self.node.input]

    @property
    def data(self) -> list[Layout]:
        """The layouts of the operands that depend on the input."""
        return [layout for layout in self.operands if layout is not None]

    @property
    def axes(self) -> list[Axis]:
        """A new list of the axes of the first operand that depends on the input."""
        return list(self.data[0].axes)

    @property
    def channel_axis(self) -> int:
        """The place of the channels, for an op on images such as a convolution."""
        attributes = self.node.attr
        if "data_format" in attributes and attributes["data_format"].s.startswith(b"NC"):
            return 1
        return len(self.shape) - 1

    @property
    def position_axes(self) -> list[int]:
        """The places of the positions, for an op on images such as a convolution."""
        return [place for place in range(1, len(self.shape)) if place != self.channel_axis]

    def observed(self, place: int) -> list[Any]:
        """Returns the values that an argument had at the trial shapes."""
        tensor = self.node.input[place]
        if producer(tensor) in self.walk.graph.data_nodes:
            raise UnknownPlace
        return np.ravel(self.walk.seen.values[tensor]).tolist()

    def named_axes(self, place: int, rank: int) -> list[int]:
        """Returns an argument that lists axes, with those counted from the end made positive."""
        return [axis % rank for axis in self.observed(place)]

    def numbers(self, place: int) -> list[Any]:
        """Returns the values of an argument for any input."""
        return self.walk.numbers(self.node.input[place], self.observed(place))

    def cells(self, factor: Factor) -> Cells:
        """Returns a factor's cells at the trial shapes."""
        return self.walk.trial.value(factor.cells)

    def moved(self, axis: Axis, size: int, move: Callable[..., Move], *arguments: Any) -> Axis:
        """Returns the axis after one of `geometry.moves`.

        The axis is lost unless the move gives the `size` that was observed.
        """
        length = size_of(axis)
        if size == length and self._leaves_alone(move, length, arguments):
            return axis
        factor = as_positions(axis)
        if factor is None:
            return unfollowed(axis, size)
        result = factor.moved(size, move, *arguments)
        try:
            predicted = self.cells(result).length
        except UnknownPlace:
            return unfollowed(axis, size)
        if predicted != size * result.dilation:
            return unfollowed(axis, size)
        return (result,)

    def layout(self, axes: Sequence[Axis], *, weighted: bool = False) -> Layout:
        """Makes the result's layout. `weighted` is for an op with weights at each position."""
        fitted = []
        for axis, size in zip(axes, self.shape, strict=True):
            if axis and size_of(axis) == size:
                fitted.append(axis)
            else:
                fitted.append(unfollowed(axis, size))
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
        """Returns the layout behind an op that may have moved anything anywhere."""
        axes: list[Axis] = [(Factor(size, lost=True),) for size in self.shape]
        if self.shape[:1] == (self.walk.seen.batch,):
            axes[0] = (Factor(self.walk.seen.batch, BATCH),)
        return self.layout(axes, weighted=True)

    def _leaves_alone(
        self, move: Callable[..., Move], length: int, arguments: tuple[Any, ...]
    ) -> bool:
        """Whether a move changes nothing, at this length or any other that an input could give."""
        if any(isinstance(argument, Formula) for argument in arguments):
            return False
        lengths = [length]
        if self.walk.seen.has_open_sizes:
            lengths.append(2 * length + 1)
        return all(_is_identity(move(tried, *arguments), tried) for tried in lengths)


def _is_identity(move: Move, length: int) -> bool:
    return move.length == length and move.offset == 0 and move.scale == 1 and move.radius == 0
