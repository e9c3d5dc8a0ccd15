"""Rules for matrix products and transforms, which replace one axis and keep the others."""

from gradserve_server.compiler.analysis.axes.joining import join
from gradserve_server.compiler.analysis.axes.op import Op
from gradserve_server.compiler.analysis.layouts import (
    Axis,
    Factor,
    Layout,
    size_of,
    sources_of,
    unfollowed,
)

_DIGITS = "9876543210"


def multiply_matrices(op: Op) -> Layout:
    """Takes the rows from the left operand and the columns from the right."""
    left, right = op.operands[:2]
    flags = ("transpose_a", "transpose_b") if op.node.op == "MatMul" else ("adj_x", "adj_y")
    left_is_transposed, right_is_transposed = (op.node.attr[flag].b for flag in flags)
    rows: Axis = ()
    columns: Axis = ()
    if right:
        inner, columns = _rows_and_columns(right, right_is_transposed)
        rows = unfollowed(inner, op.shape[-2])  # Weights on the left may mix positions.
    if left:
        rows, _ = _rows_and_columns(left, left_is_transposed)
    leading = max((layout.axes for layout in op.data), key=len)[:-2]
    return op.layout([*leading, rows, columns], weighted=True)


def einsum(op: Op) -> Layout:
    """Joins the axes that share each letter of the result."""
    terms, _, result = op.node.attr["equation"].s.decode().partition("->")
    by_letter: dict[str, list[Axis]] = {}
    for term, layout in zip(terms.split(","), op.operands, strict=True):
        if layout is None:
            continue
        for letter, axis in zip(_spelled_out(term, len(layout.axes)), layout.axes, strict=True):
            by_letter.setdefault(letter, []).append(axis)

    letters = _spelled_out(result, len(op.shape))
    axes = []
    for letter, size in zip(letters, op.shape, strict=True):
        axes.append(join(op, by_letter.get(letter, []), size))
    if _keeps_a_single_channel(op, axes):  # Then the weights have mixed positions.
        for place, letter in enumerate(letters):
            if letter not in by_letter:
                axes[place] = (Factor(op.shape[place], lost=True),)
        axes[-1] = ()
    return op.layout(axes, weighted=True)


def transform_last_axis(op: Op) -> Layout:
    """Loses the last axis, as a Fourier transform or a sort does."""
    lost = (Factor(op.shape[-1], lost=True),)
    return op.layout([*op.axes[:-1], lost])


def _rows_and_columns(matrix: Layout, is_transposed: bool) -> tuple[Axis, Axis]:
    rows, columns = matrix.axes[-2:]
    if is_transposed:
        return columns, rows
    return rows, columns


def _keeps_a_single_channel(op: Op, axes: list[Axis]) -> bool:
    """Whether an einsum with weights leaves an input's last axis, of size 1, where it was."""
    if len(op.data) != 1 or not axes:
        return False
    last = axes[-1]
    return size_of(last) == 1 and bool(sources_of(last)) and last == op.axes[-1]


def _spelled_out(term: str, rank: int) -> str:
    """Puts digits for the axes that "..." stands for."""
    unnamed = rank - len(term.replace("...", ""))
    return term.replace("...", _DIGITS[len(_DIGITS) - unnamed :])
