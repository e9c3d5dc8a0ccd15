"""Works back from a score to find which cells of each tensor can reach it, where the model slices some away.

A causal network that is read at its last step is the usual case. Pooling and strides exclude nothing.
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
"""For each input axis along which only some of a tensor's cells reach the score, a formula for which."""

# A cell of these ops' results may depend on cells at any distance.
_NOT_LOCAL = kinds.RUNNING_TOTALS | kinds.LOOPS | kinds.CONDITIONALS | {"MirrorPad"}
_JOINS = kinds.ELEMENTWISE | {"ConcatV2", "Pack"}


def trace_reach(walk: Walk, score: str) -> dict[str, Reach]:
    """The reach of each tensor that `score` is computed from."""
    reaches: dict[str, Reach] = {score: {}}
    for name, node in reversed(walk.graph.nodes.items()):
        for index in walk.outputs_of.get(name, ()):
            if f"{name}:{index}" not in reaches:
                continue
            op = Op(node, index, walk)
            wanted = reaches[f"{name}:{index}"] = _without_whole_axes(
                walk, reaches[f"{name}:{index}"]
            )
            for tensor in walk.graph.data_inputs(node):
                found = dict(_read_by(op, walk.layouts[tensor], wanted))
                reaches[tensor] = _either(reaches[tensor], found) if tensor in reaches else found
    return reaches


def _without_whole_axes(walk: Walk, reach: Reach) -> Reach:
    if walk.seen.has_open_sizes:  # At another size, some cells may be left out.
        return reach
    return {
        source: wanted for source, wanted in reach.items() if not walk.trial.value(wanted).all()
    }


def _either(first: Reach, second: Reach) -> Reach:
    return {
        source: Formula(_union, (first[source], second[source]))
        for source in first.keys() & second.keys()
    }


def _union(first: Array, second: Array) -> Array:
    return np.logical_or(first, second)


def _read_by(op: Op, operand: Layout, wanted: Reach) -> Iterator[tuple[Source, Formula]]:
    """The cells of one operand that feed the `wanted` cells of an op's result."""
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
            read = Formula(
                moves.cells_read,
                (Formula(moves.pick, (run.length, picked[source])), run.length, None),
            )
        elif source in results and op.node.op in _JOINS:
            read = wanted.get(source) if results[source].size == run.size else None
        elif source in results:
            read = _back_through_moves(op.walk, results[source], run, wanted.get(source))
        if read:
            yield source, read


def _runs(layout: Layout) -> dict[Source, Factor]:
    """The factor along each source, for the sources that have only one."""
    factors = [factor for axis in layout.axes for factor in axis]
    sources = [factor.source for factor in factors]
    return {
        run.source: run
        for run in factors
        if run.source and run.cells and sources.count(run.source) == 1
    }


def _picked(op: Op) -> Iterator[tuple[Source, object]]:
    """The sources from which an op takes one cell, and the index of each."""
    layout = op.walk.layouts[f"{op.node.name}:{op.index}"]
    if not layout.frame:
        return
    entries: list[object] = []
    if op.node.op == "StridedSlice":
        entries = [entry for entry in full_index(op) if entry is not None]
    elif op.node.op == "Unpack":
        entries = [slice(None)] * (op.node.attr["axis"].i % len(op.axes)) + [op.index]
    for axis, entry in zip(op.axes, entries, strict=False):
        if not isinstance(entry, slice) and len(axis) == 1 and axis[0].source:
            yield axis[0].source, entry


def _back_through_moves(
    walk: Walk, result: Factor, operand: Factor, wanted: Formula | None
) -> Formula | None:
    """Undoes the moves that made one factor of another. None stands for all cells."""
    current = result.cells
    while current is not operand.cells:
        if current is None or current.function is not cells.moved:
            return None
        current, move = current.arguments
        if wanted or walk.trial.value(move).crops:
            wanted = Formula(moves.cells_read, (move, Formula(cells.length_of, (current,)), wanted))
    return wanted
