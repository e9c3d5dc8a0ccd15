"""Notices that the weights of a model in memory have changed."""

import ctypes
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from gradserve_server.compiler.graph.tables import as_bytes
from gradserve_server.engines.functions import Function, traced
from gradserve_server.private.keras import all_layers, is_layer
from gradserve_server.private.tensorflow import is_lookup_table

_ANY_DEVICE = ""
# A traced function reads ResNet-50's 320 variables five times as fast as an op for each, but must
# wake a thread.
_WORTH_A_FUNCTION = 16
# A DLPack capsule points to a structure whose first field is the address of the tensor's values.
_CapsuleReader = ctypes.PYFUNCTYPE(
    ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
)
_read_capsule = _CapsuleReader(("PyCapsule_GetPointer", ctypes.pythonapi))


class WeightWatch:
    """A record of a model's weights at one moment. One thread at a time may use it.

    TensorFlow never writes to a buffer that a tensor shares: it gives the variable a new one. So
    while the record holds each variable's value, a variable whose buffer has not moved has not
    changed, and its values need not be compared.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._unlisted = _unlisted_state(model)
        self._state = self._current_state()
        self._read_all = _reader(_variables_among(self._state))
        self._values = self._read_all()
        self._addresses = [_address(value) for value in self._values]

    def has_changed(self) -> bool:
        """Whether any weight has another value, or the model has other weights or lookup tables."""
        if _identities(self._current_state()) != _identities(self._state):
            return True
        for index, value in enumerate(self._read_all()):
            address = _address(value)
            if address is not None and address == self._addresses[index]:
                continue
            if bytes(as_bytes(value)) != bytes(as_bytes(self._values[index])):
                return True
            self._values[index] = value
            self._addresses[index] = address
        return False

    def _current_state(self) -> list[Any]:
        """Returns the variables and lookup tables that the model has now."""
        unlisted = [getattr(layer, attribute, None) for layer, attribute in self._unlisted]
        return _listed_weights(self._model) + unlisted


def _identities(state: list[Any]) -> list[int]:
    return list(map(id, state))


def _variables_among(state: list[Any]) -> list[tf.Variable]:
    """Returns TensorFlow's variables, including those that Keras 3 wraps in its own."""
    variables = []
    for item in state:
        if isinstance(item, keras.Variable):
            item = item.value
        if isinstance(item, tf.Variable):
            variables.append(item)
    return variables


def _reader(variables: list[tf.Variable]) -> Callable[[], list[tf.Tensor]]:
    """Returns the quickest way to read all of `variables`. It copies none of their values."""

    def read_each() -> list[tf.Tensor]:
        return [variable.value() for variable in variables]

    if len(variables) < _WORTH_A_FUNCTION:
        return read_each
    return Function(traced(read_each, [], _ANY_DEVICE), _ANY_DEVICE)


def _listed_weights(model: Any) -> list[Any]:
    """Returns the variables of a Keras model or of a loaded SavedModel."""
    if is_layer(model):
        return list(model.weights)
    signatures = getattr(model, "signatures", {})
    return [variable for signature in signatures.values() for variable in signature.variables]


def _unlisted_state(model: Any) -> list[tuple[Any, str]]:
    """Returns the layer and attribute of everything that `model.weights` leaves out.

    That is lookup tables and, in Keras 3, TensorFlow's plain variables.
    """
    if not is_layer(model):
        return []
    is_keras_3 = isinstance(model, keras.Layer)
    unlisted = []
    for layer in all_layers(model):
        for attribute, value in vars(layer).items():
            if is_lookup_table(value) or (is_keras_3 and isinstance(value, tf.Variable)):
                unlisted.append((layer, attribute))
    return unlisted


def _address(tensor: tf.Tensor) -> int | None:
    """Returns where a tensor's values lie, on any device. Strings have no one place."""
    if tensor.dtype == tf.string:
        return None
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    return _read_capsule(capsule, b"dltensor")[0]
