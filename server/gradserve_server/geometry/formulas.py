"""Values that depend on the shapes of a model's inputs.

They are written down at load, and worked out for each request.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

SampleShapes = tuple[tuple[int, ...], ...]
"""The shape of one sample, for each of a model's inputs."""


class UnknownPlace(Exception):
    """At these shapes, it cannot be established where the cells lie."""


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """A call that is put off until the shapes are known. Any argument may be a formula."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Keeps `SHAPES` one object when formulas are pickled."""
        if self is SHAPES:
            return "SHAPES"
        return Formula, (self.function, self.arguments)


Number = int | Formula

SHAPES = Formula(tuple)
"""Stands for the shapes themselves."""


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function now if its arguments are known, and otherwise returns a formula."""
    if any(isinstance(argument, Formula) for argument in arguments):
        return Formula(function, arguments)
    return function(*arguments)


def only_at(shapes: SampleShapes, value: Any) -> Formula:
    """Returns a formula for a value that was observed at `shapes`, and is unknown at others."""
    return Formula(_if_same, (SHAPES, shapes, value))


def _if_same(shapes: SampleShapes, observed_at: SampleShapes, value: Any) -> Any:
    if shapes != observed_at:
        raise UnknownPlace
    return value


class Evaluator:
    """Works formulas out for one set of shapes, each once."""

    def __init__(self, shapes: SampleShapes) -> None:
        self.shapes = shapes
        self._values: dict[Formula, Any] = {SHAPES: shapes}

    def value(self, wanted: Any) -> Any:
        """Returns the value of a formula. Anything else is its own value."""
        # A deep network's formulas nest past Python's limit on recursion, so this keeps a stack.
        pending = self._unknown([wanted])
        while pending:
            formula = pending[-1]
            missing = self._unknown(formula.arguments)
            if missing:
                pending += missing
                continue
            pending.pop()
            if formula not in self._values:
                self._values[formula] = formula.function(*map(self._known, formula.arguments))
        return self._known(wanted)

    def _unknown(self, values: Any) -> list[Formula]:
        """Lists the formulas among `values` that are not worked out yet."""
        return [
            value for value in values if isinstance(value, Formula) and value not in self._values
        ]

    def _known(self, value: Any) -> Any:
        return self._values[value] if isinstance(value, Formula) else value
