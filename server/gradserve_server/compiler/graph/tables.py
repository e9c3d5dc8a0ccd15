"""Reads what a model's lookup tables hold, so that it can be hashed."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from gradserve_server.compiler.graph.ops import Node, copy_op

MAKERS = {"HashTableV2", "MutableHashTableV2", "MutableHashTableOfTensorsV2"}
"""Ops that give a table by its name. A model from TensorFlow 1 has these, where a later one captures the table."""
# The attributes in which each op that reads a table states the types of its keys and of its values.
_TYPE_ATTRIBUTES = {
    "LookupTableFindV2": ("Tin", "Tout"),
    "LookupTableExportV2": ("Tkeys", "Tvalues"),
}


def open_table(maker: Node) -> tf.Tensor:
    """Returns the handle of the table that a node names."""
    return tf.function(lambda: copy_op(maker, [])[0], autograph=False).get_concrete_function()()


def contents(handle: tf.Tensor, readers: Iterable[Node]) -> bytes:
    """Returns as much of a table as the nodes that read it can see, in the same form in every process.

    A handle does not say which types its table holds, or that it is a table at all. Its readers do.
    """
    by_op = {reader.op: reader for reader in readers}
    for op, attributes in _TYPE_ATTRIBUTES.items():
        if op in by_op:
            key_type, value_type = (by_op[op].attr[name].type for name in attributes)
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=key_type, Tvalues=value_type
            )
            # A table's own order differs between processes. A dense table gives each key as a row.
            order = np.lexsort(np.atleast_2d(keys.numpy().T))
            return b"".join(as_bytes(tf.gather(column, order)) for column in (keys, values))
    if "LookupTableSizeV2" in by_op:
        return bytes(as_bytes(tf.raw_ops.LookupTableSizeV2(table_handle=handle)))
    return b""


def as_bytes(tensor: Any) -> bytes | memoryview:
    """Returns a tensor's values. NumPy's buffer of strings would hold their addresses instead."""
    if tensor.dtype == tf.string:
        return tf.io.serialize_tensor(tensor).numpy()
    return np.ascontiguousarray(tensor).data
