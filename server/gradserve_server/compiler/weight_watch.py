"""Notices that the weights of a model in memory have changed."""

import ctypes
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.ops.lookup_ops import LookupInterface

from gradserve_server.compiler.graph.tables import as_bytes
from gradserve_server.engines.reference import Function, traced

_ANY_DEVICE = ""
# A traced function reads ResNet-50's 320 variables five times as fast as an op for each, but must wake a thread.
_WORTH_A_FUNCTION = 16
# A DLPack capsule points to a structure whose first field is the address of the tensor's values.
_CapsuleReader = ctypes.PYFUNCTYPE(
    ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
)
_read_capsule = _CapsuleReader(("PyCapsule_GetPointer", ctypes.pythonapi))


class WeightWatch:
    """A record of a model's weights at one moment. One thread at a time may use it.

    TensorFlow never writes to a buffer that a tensor shares: it gives the variable a new one. So while the record holds
    each variable's value, a variable whose buffer has not moved has not changed, and its values need not be compared.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._unlisted = _unlisted_state(model)
        self._state = self._current_state()
        unwrapped = [
            part.value if isinstance(part, keras.Variable) else part for part in self._state
        ]
        self._read_all = _reader([part for part in unwrapped if isinstance(part, tf.Variable)])
        self._values = self._read_all()
        self._addresses = [_address(value) for value in self._values]

    def has_changed(self) -> bool:
        """Whether any weight has another value, or the model has other weights or lookup tables."""
        if list(map(id, self._current_state())) != list(map(id, self._state)):
            return True
        for place, value in enumerate(self._read_all()):
            address = _address(value)
            if address is not None and address == self._addresses[place]:
                continue
            if bytes(as_bytes(value)) != bytes(as_bytes(self._values[place])):
                return True
            self._values[place] = value
            self._addresses[place] = address
        return False

    def _current_state(self) -> list[Any]:
        return _listed_weights(self._model) + [
            getattr(layer, name, None) for layer, name in self._unlisted
        ]


def _reader(variables: list[tf.Variable]) -> Callable[[], list[tf.Tensor]]:
    """Returns the quickest way to read all of `variables`. It copies none of their values."""

    def read_each() -> list[tf.Tensor]:
        return [variable.value() for variable in variables]

    if len(variables) < _WORTH_A_FUNCTION:
        return read_each
    return Function(traced(read_each, [], _ANY_DEVICE), _ANY_DEVICE)


def _listed_weights(model: Any) -> list[Any]:
    """Returns the variables of a Keras model or of a loaded SavedModel."""
    if hasattr(model, "_flatten_layers"):
        return list(model.weights)
    signatures = getattr(model, "signatures", {})
    return [variable for signature in signatures.values() for variable in signature.variables]


def _unlisted_state(model: Any) -> list[tuple[Any, str]]:
    """Returns the layer and attribute of what `weights` leaves out: lookup tables, and Keras 3's plain variables."""
    kinds = (LookupInterface, tf.Variable) if isinstance(model, keras.Layer) else LookupInterface
    layers = model._flatten_layers() if hasattr(model, "_flatten_layers") else []
    return [
        (layer, name)
        for layer in layers
        for name, value in vars(layer).items()
        if isinstance(value, kinds)
    ]


def _address(tensor: tf.Tensor) -> int | None:
    """Returns where a tensor's values lie, on any device. Strings have no one place."""
    if tensor.dtype == tf.string:
        return None
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    return _read_capsule(capsule, b"dltensor")[0]
