"""Finds the lookups whose ids come from a model's inputs, and guards them against stray ids.

A stray id is one that is out of range. Left alone, XLA clamps it, a GPU returns zeros, Keras 3
wraps a negative one, and LiteRT fails the whole batch. So the guard is a part of what each engine
runs: it reads row 0 for such an id, and reports the id.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import Builder, Graph, producer
from gradserve_server.compiler.graph.ops import Node, copy_op
from gradserve_server.compiler.graph.traced import Traced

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
    """The indices of the inputs that the ids come from."""
    is_computed: bool
    """False if the ids are an input's own values, at most sliced, reshaped or cast."""
    is_learned: bool
    """Whether the ids come out of the network's own layers."""

    @property
    def stray_id_message(self) -> str:
        """Says what was wanted and what came, with `{id}` for the guard's report."""
        if self.is_computed:
            return (
                f"computes the id {{id}} from this sample, but its layer {self.layer!r} takes "
                f"ids from 0 to {self.rows - 1}. Check the values that the id is made from."
            )
        return (
            f"takes whole numbers from 0 to {self.rows - 1} as ids for layer {self.layer!r} "
            "but got {id}."
        )


def find_lookups(traced: Traced) -> list[Lookup]:
    """Lists the gathers whose ids an input could push out of range."""
    lookups = []
    for node in traced.graph.nodes.values():
        if node.op not in _GATHERS:
            continue
        lookup = _as_lookup(traced, node)
        if lookup is not None:
            lookups.append(lookup)
    return lookups


def _as_lookup(traced: Traced, gather: Node) -> Lookup | None:
    """Describes a gather, or returns None if it needs no guard or cannot have one."""
    graph = traced.graph
    source, indices = gather.input[:2]
    if producer(indices) not in graph.data_nodes:
        return None
    reads_table = producer(source) not in graph.data_nodes
    # Counting from the end makes sense along a sample, but not in a table.
    ids = _before_casts(graph, indices, unwrap=reads_table)

    upstream = graph.ancestors([ids]) & graph.data_nodes
    ops = {graph.nodes[name].op for name in upstream} - {"Placeholder"}
    if any(op.startswith(_POSITION_OPS) for op in ops):
        return None
    is_learned = any(kind in op for op in ops for kind in _LEARNED_OPS)
    if is_learned and not reads_table:
        return None
    rows = _count_rows(traced, gather)
    if not rows:
        return None

    inputs = [index for index, tensor in enumerate(graph.inputs) if producer(tensor) in upstream]
    return Lookup(
        node=gather.name,
        layer=layer_of(traced, gather.name),
        ids=ids,
        rows=rows,
        inputs=tuple(inputs),
        is_computed=not all(_keeps_values(graph.nodes[name]) for name in upstream),
        is_learned=is_learned,
    )


def layer_of(traced: Traced, node: str) -> str:
    """Names the layer that a node belongs to, for a message."""
    return "/".join(call.name for call in traced.calls[node]) or node


def replacing_stray_ids(lookups: Sequence[Lookup]) -> Builder:
    """Returns a builder for `Graph.replay` under which none of `lookups` can fail."""
    rows = {lookup.node: lookup.rows for lookup in lookups}

    def build(node: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        if node.name in rows:
            table, ids, *axis = operands
            # Not a clip: LiteRT's converter makes one from 0 to 6 a Relu6, which it cannot run on
            # integers.
            is_legal = (ids >= 0) & (ids < rows[node.name])
            operands = [table, tf.where(is_legal, ids, tf.zeros_like(ids)), *axis]
        return copy_op(node, operands)

    return build


def replay_guarded(
    graph: Graph,
    lookups: Sequence[Lookup],
    inputs: Sequence[tf.Tensor],
    fetches: Sequence[str],
) -> list[tf.Tensor]:
    """Returns the fetches and then, if there are lookups, one more tensor: each one's stray id.

    That is the first id in the whole batch that is out of range. 0 is always in range, so it stands
    for none.
    """
    id_names = [lookup.ids for lookup in lookups]
    build = replacing_stray_ids(lookups)
    tensors = graph.replay(graph.input_feeds(inputs), [*fetches, *id_names], build)
    if not lookups:
        return tensors
    fetched = tensors[: len(fetches)]
    id_tensors = tensors[len(fetches) :]
    strays = [_first_stray(lookup, ids) for lookup, ids in zip(lookups, id_tensors, strict=True)]
    return [*fetched, tf.stack(strays)]


def _first_stray(lookup: Lookup, ids: tf.Tensor) -> tf.Tensor:
    """Returns the first id that is not legal, or 0."""
    ids = tf.reshape(tf.cast(ids, tf.float32), [-1])
    ids = tf.pad(ids, [[1, 0]])  # An argmax needs at least one value.
    is_legal = (ids > -1) & (ids < lookup.rows)  # The cast to an integer rounds towards 0.
    if not lookup.is_computed:
        is_legal &= tf.equal(ids, tf.floor(ids))
    is_stray = tf.cast(~is_legal, tf.float32)
    strays = tf.where(is_legal, 0.0, ids)
    return tf.gather(strays, tf.argmax(is_stray, output_type=tf.int32))


def _keeps_values(node: Node) -> bool:
    """Whether an op passes ids on as they are, at most moved or in another type."""
    if node.op == "Cast":
        return node.attr["DstT"].type != tf.bool.as_datatype_enum
    return node.op == "Placeholder" or node.op in kinds.RESHAPES | _SLICING_OPS


def _before_casts(graph: Graph, tensor: str, *, unwrap: bool) -> str:
    """Steps back over casts, reshapes and, with `unwrap`, Keras 3's wrapping of negative ids."""
    while True:
        node = graph.node_of(tensor)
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
    condition, wrapped, ids = node.input
    comparison = graph.node_of(condition)
    addition = graph.node_of(wrapped)
    if comparison.op != "Less" or addition.op != "AddV2":
        return False
    return comparison.input[0] == ids and addition.input[0] == ids


def _count_rows(traced: Traced, gather: Node) -> int | None:
    """Returns the size of the axis that a gather picks from, or None if that is open."""
    graph = traced.graph
    if gather.op == "ResourceGather":
        variables = graph.ancestors(gather.input[:1]) & graph.weights.keys()
        return min((graph.weights[name].shape[0] for name in variables), default=None)

    table_name, _, axis_name = gather.input
    rows: int | None = None

    def read_rows(*inputs: tf.Tensor) -> None:
        nonlocal rows
        table, axis_tensor = graph.replay(graph.input_feeds(inputs), [table_name, axis_name])
        axis = tf.get_static_value(axis_tensor)
        if axis is not None and table.shape.rank:
            rows = table.shape[int(axis)]

    tf.function(read_rows, autograph=False).get_concrete_function(*traced.inputs.values())
    return rows
