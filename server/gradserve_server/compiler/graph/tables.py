"""Reads what a model's lookup tables hold, so that it can be hashed."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from gradserve_server.compiler.graph.ops import Node, copy_op

MAKERS = {"HashTableV2", "MutableHashTableV2", "MutableHashTableOfTensorsV2"}
"""The ops that give a table by its name, in a model from TensorFlow 1. Later ones capture it."""

# The attributes in which each op that reads a table states the types of its keys and of its values.
_TYPE_ATTRIBUTES = {
    "LookupTableFindV2": ("Tin", "Tout"),
    "LookupTableExportV2": ("Tkeys", "Tvalues"),
}


def open_table(maker: Node) -> tf.Tensor:
    """Returns the handle of the table that a node names."""

    def get_handle() -> tf.Tensor:
        return copy_op(maker, [])[0]

    function = tf.function(get_handle, autograph=False).get_concrete_function()
    return function()


def contents(handle: tf.Tensor, readers: Iterable[Node]) -> bytes:
    """Returns as much of a table as its readers can see, in the same form in every process.

    A handle does not say which types its table holds, or that it is a table at all. Its readers do.
    """
    readers_by_op = {reader.op: reader for reader in readers}
    for op, (key_attribute, value_attribute) in _TYPE_ATTRIBUTES.items():
        if op in readers_by_op:
            attributes = readers_by_op[op].attr
            key_type = attributes[key_attribute].type
            value_type = attributes[value_attribute].type
            return _sorted_entries(handle, key_type, value_type)
    if "LookupTableSizeV2" in readers_by_op:
        size = tf.raw_ops.LookupTableSizeV2(table_handle=handle)
        return bytes(as_bytes(size))
    return b""


def as_bytes(tensor: Any) -> bytes | memoryview:
    """Returns the bytes of a tensor's values."""
    if tensor.dtype == tf.string:  # NumPy's buffer would hold the strings' addresses.
        return tf.io.serialize_tensor(tensor).numpy()
    return np.ascontiguousarray(tensor).data


def _sorted_entries(handle: tf.Tensor, key_type: int, value_type: int) -> bytes:
    """Returns a table's keys and then its values, by key. Its own order varies by process."""
    keys, values = tf.raw_ops.LookupTableExportV2(
        table_handle=handle,
        Tkeys=key_type,
        Tvalues=value_type,
    )
    key_columns = np.atleast_2d(keys.numpy().T)  # A dense table gives each key as a row.
    order = np.lexsort(key_columns)
    return b"".join(as_bytes(tf.gather(tensor, order)) for tensor in (keys, values))
