"""Where a map belongs, by Keras's own layer settings. It shares no code with the server."""

import numpy as np
from keras import layers

from tests.support.eager import find, stretch


def over_input(values, model, layer, size):
    """Lays the map of a flat Keras 3 model's layer over an input of `size`, by the default rule."""
    layer = find(model, layer) if isinstance(layer, str) else layer
    cells = [_cells(layer.output, axis, length, {}) for axis, length in enumerate(size)]
    assert tuple(count for count, *_ in cells) == values.shape
    stretched = [
        (np.arange(count) + 0.5) * length / count - 0.5
        for count, length in zip(values.shape, size, strict=True)
    ]
    centres = [first + spacing * np.arange(count) for count, first, spacing, _ in cells]
    if all(
        np.abs(centres[axis] - stretched[axis]).max() <= cells[axis][2] / 2
        for axis in range(len(size))
    ):
        return stretch(values, size)
    return at_centres(values, size, [(first, spacing) for _, first, spacing, _ in cells])


def at_centres(values, size, cells):
    """Lays a map over an input of `size`. `cells` has each axis's first centre and spacing.

    The outermost cells hold for half a cell, and fade over one more.
    """
    for axis, (length, (first, spacing)) in enumerate(zip(size, cells, strict=True)):
        last = values.shape[axis] - 1
        knots = first + spacing * np.r_[-1.5, -0.5, np.arange(last + 1), last + 0.5, last + 1.5]

        def along(line, knots=knots, length=length):
            return np.interp(np.arange(length), knots, np.r_[0, line[0], line, line[-1], 0])

        values = np.apply_along_axis(along, axis, values)
    return values


def _cells(tensor, axis, length, known):
    """Returns the count, first centre, spacing and field of a tensor's cells along one axis.

    There are none after global pooling.
    """
    if id(tensor) not in known:
        operation, number, _ = tensor._keras_history
        if isinstance(operation, layers.InputLayer):
            return length, 0, 1, 1
        operands = operation._inbound_nodes[number].input_tensors
        branches = [_cells(operand, axis, length, known) for operand in operands]
        known[id(tensor)] = _after(operation, [cells for cells in branches if cells], axis)
    return known[id(tensor)]


def _after(operation, branches, axis):
    kind = type(operation).__name__
    if not branches or kind.startswith("Global"):
        return None
    field = min(branch[3] for branch in branches)
    firsts = [branch[1] for branch in branches if branch[3] == field]
    count, _, spacing, _ = branches[0]
    first, field = (min(firsts) + max(firsts)) / 2, field + max(firsts) - min(firsts)
    if kind.startswith(("ZeroPadding", "Cropping")):
        amounts = np.reshape(
            operation.padding if "Padding" in kind else np.negative(operation.cropping), (-1, 2)
        )
        return count + amounts[axis].sum(), first - amounts[axis][0] * spacing, spacing, field
    window = getattr(operation, "kernel_size", None) or getattr(operation, "pool_size", None)
    if window is None:
        return count, first, spacing, field
    size, stride = window[axis], operation.strides[axis]
    padding = (
        max((-(-count // stride) - 1) * stride + size - count, 0)
        if operation.padding == "same"
        else 0
    )
    centre = (size - 1) / 2 - padding // 2
    return (
        (count + padding - size) // stride + 1,
        first + centre * spacing,
        spacing * stride,
        field + (size - 1) * spacing,
    )
