"""The plain graph: TensorFlow's own kernels."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server import metrics
from gradserve_server.cam.methods import METHODS, rectify
from gradserve_server.engines import cache
from gradserve_server.engines.base import VIEWS, Cut, Executable, Program, questions_spec

_NO_VECTOR = np.zeros((1, 1), np.float32)


class Function:
    """One concrete function on a device, with any weights as its last arguments. It is never traced again."""

    def __init__(self, concrete: Any, device: str, weights: Sequence[tf.Tensor] = ()) -> None:
        self.concrete, self._device = concrete, device
        self.resident = [*weights, *concrete.captured_inputs]
        # Calling `concrete` itself checks every argument in Python, which takes longer than a small model does.
        self._call = concrete.inference_fn.call_flat

    def __call__(self, *arguments: Any) -> list[tf.Tensor]:
        with tf.device(self._device):
            return list(self._call(*map(tf.convert_to_tensor, arguments), *self.resident))


def traced(
    body: Callable[..., Any], signature: Sequence[Any], device: str, *, xla: bool = False
) -> Any:
    with tf.device(device):
        return tf.function(body, autograph=False, jit_compile=xla).get_concrete_function(*signature)


class PlainGraph:
    """The reference for the other engines, and the only one for any shape, for masks and for vectors.

    Each part is traced when it is first used.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._halves = program, program.halves
        self._no_mask = np.full([1] * program.mask.shape.rank, -1, np.float32)

    @property
    def executable(self) -> Executable:
        return Executable(self.trunk, self.head)

    def trunk(self, inputs: list[Array]) -> Cut:
        return self._trunk(*inputs)

    def head(
        self,
        cut: Cut,
        questions: Array,
        views: bool,
        mask: Array | None = None,
        vector: Array | None = None,
    ) -> list[Any]:
        return answers_on_host(self._head(questions, *self._or_blanks(mask, vector), *cut), views)

    def ablated(
        self, cut: Cut, question: Array, mask: Array | None, vector: Array | None, dropped: Array
    ) -> Array:
        return self._ablated(question, *self._or_blanks(mask, vector), dropped, *cut)[0].numpy()

    @property
    def resident(self) -> list[tf.Tensor]:
        """The weights that the parts traced so far read."""
        return [
            one
            for part in vars(self).values()
            if isinstance(part, Function)
            for one in part.resident
        ]

    def free_trunk(self) -> None:
        vars(self).pop("_trunk", None)

    def _or_blanks(self, mask: Array | None, vector: Array | None) -> tuple[Array, Array]:
        return self._no_mask if mask is None else mask, _NO_VECTOR if vector is None else vector

    @functools.cached_property
    def _trunk(self) -> Function:
        return self._function(lambda *inputs: self._halves.trunk(inputs), self._program.inputs)

    @functools.cached_property
    def _head(self) -> Function:
        return self._function(
            lambda questions, mask, vector, *cut: self._halves.head(cut, questions, mask, vector),
            [*self._asking(self._program.inputs[0].shape[0]), *self._cut_specs],
        )

    @functools.cached_property
    def _ablated(self) -> Function:
        return self._function(
            lambda question, mask, vector, dropped, *cut: self._halves.ablated(
                cut, question, mask, vector, dropped
            ),
            [*self._asking(1), tf.TensorSpec((None, None)), *self._cut_specs],
        )

    @functools.cached_property
    def _cut_specs(self) -> list[tf.TensorSpec]:
        """Kept in the cache, since tracing a trunk for these alone is a tenth of a warm start."""
        if (kept := cache.read(*(key := (self._program.key, "cut")))) is None:
            specs = [
                (None if tensor.shape.rank is None else list(tensor.shape), tensor.dtype.name)
                for tensor in self._trunk.concrete.outputs
            ]
            cache.write(kept := json.dumps(specs).encode(), *key)
        return [tf.TensorSpec(shape, dtype) for shape, dtype in json.loads(kept)]

    def _asking(self, batch: int | None) -> list[tf.TensorSpec]:
        return [questions_spec(batch), self._program.mask, tf.TensorSpec((None, None))]

    def _function(self, body: Callable[..., Any], signature: list[tf.TensorSpec]) -> Function:
        function = Function(traced(body, signature, self._program.device), self._program.device)
        metrics.COMPILATIONS.labels(self._program.model, "graph").inc()
        return function


def answers_on_host(results: list[tf.Tensor], views: bool) -> list[Any]:
    """The views stay on the device."""
    return [tensor.numpy() for tensor in results[:-VIEWS]] + (results[-VIEWS:] if views else [])


@functools.cache
def method_function(method: str, device: str) -> Function:
    """From the views and each sample's `normalize` to flat maps. It knows no model, so all of them share it."""

    def maps(
        reached: tf.Tensor, activations: tf.Tensor, gradients: tf.Tensor, normalize: tf.Tensor
    ) -> tf.Tensor:
        return rectify(METHODS[method](activations, gradients) * reached, normalize[:, None])

    view = tf.TensorSpec((None, None, None))
    return Function(
        traced(maps, [tf.TensorSpec((None, None)), view, view, tf.TensorSpec([None])], device),
        device,
    )
