"""Rules for matrix products and transforms, which replace one axis and keep the others."""

from gradserve_server.compiler.analysis.axes.joining import join
from gradserve_server.compiler.analysis.axes.op import Op
from gradserve_server.compiler.analysis.layouts import Axis, Factor, Layout, unfollowed


def multiply_matrices(op: Op) -> Layout:
    left, right = op.operands[:2]
    flags = ("transpose_a", "transpose_b") if op.node.op == "MatMul" else ("adj_x", "adj_y")
    rows = left.axes[-1 if op.node.attr[flags[0]].b else -2] if left else ()
    columns = right.axes[-2 if op.node.attr[flags[1]].b else -1] if right else ()
    if left is None and right:  # Weights on the left mix the rows, which may be positions.
        rows = unfollowed(right.axes[-1 if op.node.attr[flags[1]].b else -2], op.shape[-2])
    leading = max((layout.axes for layout in op.data), key=len)[:-2]
    return op.layout([*leading, rows, columns], weighted=True)


def einsum(op: Op) -> Layout:
    terms, _, result = op.node.attr["equation"].s.decode().partition("->")
    by_letter: dict[str, list[Axis]] = {}
    for term, layout in zip(terms.split(","), op.operands, strict=True):
        if layout:
            for letter, axis in zip(_spelled_out(term, len(layout.axes)), layout.axes, strict=True):
                by_letter.setdefault(letter, []).append(axis)
    letters = zip(_spelled_out(result, len(op.shape)), op.shape, strict=True)
    return op.layout(
        [join(op, by_letter.get(letter, []), size) for letter, size in letters], weighted=True
    )


def transform_last_axis(op: Op) -> Layout:
    return op.layout([*op.axes[:-1], (Factor(op.shape[-1], lost=True),)])


def _spelled_out(term: str, rank: int) -> str:
    """Puts digits for the axes that "..." stands for."""
    return term.replace("...", "9876543210"[10 - (rank - len(term) + 3) :])
