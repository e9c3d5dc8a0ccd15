"""Finds which cells of each tensor can reach a score, where the model slices some away.

A causal network that is read at its last step is the usual case. Pooling and strides exclude
nothing.
"""

from collections.abc import Iterator

import numpy as np

from gradserve.results import Array
from gradserve_server.compiler.analysis.axes.op import Op, Walk
from gradserve_server.compiler.analysis.axes.slicing import full_index
from gradserve_server.compiler.analysis.layouts import Factor, Layout, Source
from gradserve_server.compiler.graph import kinds
from gradserve_server.geometry import cells, moves
from gradserve_server.geometry.formulas import Formula

Reach = dict[Source, Formula]
"""By input axis, a formula for which cells reach the score. Along an axis not listed, all do."""

# A cell of these ops' results may depend on cells at any distance.
_NOT_LOCAL = kinds.RUNNING_TOTALS | kinds.LOOPS | kinds.CONDITIONALS | {"MirrorPad"}
_JOINS = kinds.ELEMENTWISE | {"ConcatV2", "Pack"}


def trace_reach(walk: Walk, score: str) -> dict[str, Reach]:
    """Works back from `score`, and returns the reach of each tensor that it is computed from."""
    reaches: dict[str, Reach] = {score: {}}
    for name, node in reversed(walk.graph.nodes.items()):
        for index in walk.outputs_of.get(name, ()):
            result = f"{name}:{index}"
            if result not in reaches:
                continue
            reaches[result] = _without_whole_axes(walk, reaches[result])
            op = Op(node, index, walk)
            for tensor in walk.graph.data_inputs(node):
                reach = dict(_read_by(op, walk.layouts[tensor], reaches[result]))
                if tensor in reaches:
                    reach = _either(reaches[tensor], reach)
                reaches[tensor] = reach
    return reaches


def _without_whole_axes(walk: Walk, reach: Reach) -> Reach:
    """Drops the axes along which every cell reaches the score."""
    if walk.seen.has_open_sizes:  # At another size, some cells may be left out.
        return reach
    return {
        source: wanted for source, wanted in reach.items() if not walk.trial.value(wanted).all()
    }


def _either(first: Reach, second: Reach) -> Reach:
    """Returns the reach of a tensor that has two paths to the score."""
    return {
        source: Formula(_union, (first[source], second[source]))
        for source in first.keys() & second.keys()
    }


def _union(first: Array, second: Array) -> Array:
    return np.logical_or(first, second)


def _read_by(op: Op, operand: Layout, wanted: Reach) -> Iterator[tuple[Source, Formula]]:
    """Yields the cells of one operand that feed the `wanted` cells of an op's result."""
    mixes_positions = op.node.op in kinds.WEIGHTED and len(op.data) > 1  # Attention.
    if op.node.op in _NOT_LOCAL or mixes_positions:
        return
    results = _runs(op.walk.layouts[f"{op.node.name}:{op.index}"])
    picked = dict(_picked(op))
    for source, run in _runs(operand).items():
        if op.node.op in kinds.NORMALISERS and run in operand.axes[-1]:
            continue
        read = None
        if source in picked:
            pick = Formula(moves.pick, (run.length, picked[source]))
            read = Formula(moves.cells_read, (pick, run.length, None))
        elif source in results and op.node.op in _JOINS:
            if results[source].size == run.size:  # Otherwise it is broadcast or concatenated.
                read = wanted.get(source)
        elif source in results:
            read = _back_through_moves(op.walk, results[source], run, wanted.get(source))
        if read:
            yield source, read


def _runs(layout: Layout) -> dict[Source, Factor]:
    """Returns the factor along each source, for the sources that have only one."""
    factors = [factor for axis in layout.axes for factor in axis]
    sources = [factor.source for factor in factors]
    return {
        run.source: run
        for run in factors
        if run.source and run.cells and sources.count(run.source) == 1
    }


def _picked(op: Op) -> Iterator[tuple[Source, object]]:
    """Yields the sources from which an op takes one cell, and the index of each."""
    layout = op.walk.layouts[f"{op.node.name}:{op.index}"]
    if not layout.frame:
        return
    entries: list[object] = []
    if op.node.op == "StridedSlice":
        entries = [entry for entry in full_index(op) if entry is not None]
    elif op.node.op == "Unpack":
        place = op.node.attr["axis"].i % len(op.axes)
        entries = [slice(None)] * place + [op.index]
    for axis, entry in zip(op.axes, entries, strict=False):
        if not isinstance(entry, slice) and len(axis) == 1 and axis[0].source:
            yield axis[0].source, entry


def _back_through_moves(
    walk: Walk, result: Factor, operand: Factor, wanted: Formula | None
) -> Formula | None:
    """Carries `wanted` back through the moves that made `result` of `operand`.

    None stands for all cells.
    """
    current = result.cells
    while current is not operand.cells:
        if current is None or current.function is not cells.moved:
            return None
        current, move = current.arguments
        if wanted or walk.trial.value(move).crops:
            length = Formula(cells.length_of, (current,))
            wanted = Formula(moves.cells_read, (move, length, wanted))
    return wanted
