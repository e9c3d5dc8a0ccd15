"""Finds the lookups whose ids come from a model's inputs, and guards them against an id that is out of range.

Left alone, XLA clamps such an id, a GPU returns zeros, Keras 3 wraps a negative one, and LiteRT fails the whole
batch. So the guard is a part of what each engine runs: it reads row 0 for such an id, and reports the id.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import Builder, Graph, producer
from gradserve_server.compiler.graph.ops import Node, copy_op
from gradserve_server.compiler.graph.tracing import Traced

_GATHERS = {"GatherV2", "ResourceGather"}
_SLICING_OPS = {
    "ConcatV2",
    "Pack",
    "ReverseV2",
    "Slice",
    "Split",
    "SplitV",
    "StridedSlice",
    "Unpack",
}
# These return positions in a tensor, which no input can push out of range.
_POSITION_OPS = ("ArgMax", "ArgMin", "NonMaxSuppression", "TopK", "Unique", "Where")
_LEARNED_OPS = ("Conv", "Einsum", "MatMul", "While")


@dataclass(frozen=True)
class Lookup:
    """An embedding, or another gather, as plain data."""

    node: str
    layer: str
    ids: str
    """The tensor of ids, from before any cast could truncate or wrap them."""
    rows: int
    inputs: tuple[int, ...]
    """The places of the inputs that the ids come from."""
    is_computed: bool
    """False if the ids are an input's own values, at most sliced, reshaped or cast."""
    is_learned: bool
    """Whether the ids come out of the network's own layers."""

    def describe_stray(self, stray: float) -> str:
        """Says what was wanted and what came, given the guard's report."""
        if self.is_computed:
            return (
                f"computes the id {stray:.8g} from this sample, but its layer {self.layer!r} takes ids from 0 to "
                f"{self.rows - 1}. Check the values that the id is made from."
            )
        return f"takes whole numbers from 0 to {self.rows - 1} as ids for layer {self.layer!r} but got {stray:.8g}."


def find_lookups(traced: Traced) -> list[Lookup]:
    """Lists the gathers whose ids an input could push out of range."""
    graph = traced.graph
    lookups = []
    for node in graph.nodes.values():
        if node.op not in _GATHERS or producer(node.input[1]) not in graph.data_nodes:
            continue
        reads_table = producer(node.input[0]) not in graph.data_nodes
        # Counting from the end makes sense along a sample, but not in a table.
        ids = _before_casts(graph, node.input[1], unwrap=reads_table)
        upstream = graph.ancestors([ids]) & graph.data_nodes
        ops = {graph.nodes[name].op for name in upstream} - {"Placeholder"}
        is_learned = any(kind in op for op in ops for kind in _LEARNED_OPS)
        if any(op.startswith(_POSITION_OPS) for op in ops) or (is_learned and not reads_table):
            continue
        rows = _count_rows(traced, node)
        if not rows:
            continue
        lookups.append(
            Lookup(
                node=node.name,
                layer=layer_of(traced, node.name),
                ids=ids,
                rows=rows,
                inputs=tuple(
                    place
                    for place, tensor in enumerate(graph.inputs)
                    if producer(tensor) in upstream
                ),
                is_computed=not all(_keeps_values(graph.nodes[name]) for name in upstream),
                is_learned=is_learned,
            )
        )
    return lookups


def layer_of(traced: Traced, node: str) -> str:
    """Names the layer that a node belongs to, for a message."""
    return "/".join(call.name for call in traced.calls[node]) or node


def replacing_stray_ids(lookups: Sequence[Lookup]) -> Builder:
    """Returns a builder for `Graph.replay` under which none of `lookups` can fail."""
    rows = {lookup.node: lookup.rows for lookup in lookups}

    def build(node: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        if node.name in rows:
            table, ids, *axis = operands
            # Not a clip: LiteRT's converter makes one from 0 to 6 a Relu6, which it cannot run on integers.
            is_legal = (ids >= 0) & (ids < rows[node.name])
            operands = [table, tf.where(is_legal, ids, tf.zeros_like(ids)), *axis]
        return copy_op(node, operands)

    return build


def replay_guarded(
    graph: Graph, lookups: Sequence[Lookup], inputs: Sequence[tf.Tensor], fetches: Sequence[str]
) -> list[tf.Tensor]:
    """Returns the fetches and then, if there are lookups, one more tensor: each one's stray id.

    A stray id is the first in the whole batch that is out of range. 0 is always in range, so it stands for none.
    """
    feeds = dict(zip(graph.inputs, inputs, strict=True))
    found = graph.replay(
        feeds, [*fetches, *(lookup.ids for lookup in lookups)], replacing_stray_ids(lookups)
    )
    if not lookups:
        return found
    strays = [
        _first_stray(lookup, ids)
        for lookup, ids in zip(lookups, found[len(fetches) :], strict=True)
    ]
    return [*found[: len(fetches)], tf.stack(strays)]


def _first_stray(lookup: Lookup, ids: tf.Tensor) -> tf.Tensor:
    ids = tf.reshape(tf.cast(ids, tf.float32), [-1])
    ids = tf.pad(ids, [[1, 0]])  # An argmax needs at least one value.
    is_legal = (ids > -1) & (ids < lookup.rows)  # The cast to an integer rounds towards 0.
    if not lookup.is_computed:
        is_legal &= tf.equal(ids, tf.floor(ids))
    is_stray = tf.cast(~is_legal, tf.float32)
    return tf.gather(tf.where(is_legal, 0.0, ids), tf.argmax(is_stray, output_type=tf.int32))


def _keeps_values(node: Node) -> bool:
    if node.op == "Cast":
        return node.attr["DstT"].type != tf.bool.as_datatype_enum
    return node.op == "Placeholder" or node.op in kinds.RESHAPES | _SLICING_OPS


def _before_casts(graph: Graph, tensor: str, *, unwrap: bool) -> str:
    """Steps back over casts and reshapes and, with `unwrap`, over Keras 3's wrapping of negative ids."""
    while True:
        node = graph.nodes[producer(tensor)]
        if node.op in kinds.RESHAPES and _keeps_values(node):
            tensor = node.input[0]
        elif unwrap and _wraps_negatives(graph, node):
            tensor = node.input[2]
        else:
            return tensor


def _wraps_negatives(graph: Graph, node: Node) -> bool:
    """Recognises `where(ids < 0, ids + rows, ids)`."""
    if node.op != "SelectV2":
        return False
    test, shifted = (graph.nodes[producer(tensor)] for tensor in node.input[:2])
    return (test.op, shifted.op) == ("Less", "AddV2") and test.input[0] == shifted.input[
        0
    ] == node.input[2]


def _count_rows(traced: Traced, gather: Node) -> int | None:
    """The size of the axis that a gather picks from, or None if that is open."""
    graph = traced.graph
    if gather.op == "ResourceGather":
        variables = graph.ancestors(gather.input[:1]) & graph.weights.keys()
        return min((graph.weights[name].shape[0] for name in variables), default=None)
    sizes = []

    def read_size(*inputs: tf.Tensor) -> None:
        table, axis = graph.replay(
            dict(zip(graph.inputs, inputs, strict=True)), [gather.input[0], gather.input[2]]
        )
        axis = tf.get_static_value(axis)
        if axis is not None and table.shape.rank:
            sizes.append(table.shape[int(axis)])

    tf.function(read_size, autograph=False).get_concrete_function(*traced.inputs.values())
    return sizes[0] if sizes else None
