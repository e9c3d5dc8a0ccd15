"""The two engines that are `tf.function`s, and the head that every engine shares."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import tensorflow as tf

from gradserve.results import Array
from gradserve_server import metrics
from gradserve_server.cam.scores import Question
from gradserve_server.engines.program import Program, Shapes


class Function:
    """One concrete function on the program's device. Its signature is fixed, so it is never traced again."""

    def __init__(
        self, program: Program, body: Callable[..., Any], signature: list[tf.TensorSpec], *, xla: bool = False
    ) -> None:
        self._device = program.device
        self.function = tf.function(body, input_signature=signature, autograph=False, jit_compile=xla)
        with tf.device(self._device):
            self.concrete = self.function.get_concrete_function()
        metrics.COMPILATIONS.labels(program.model, "xla" if xla else "graph").inc()

    def __call__(self, *arguments: Any) -> Any:
        with tf.device(self._device):
            return self.concrete(*map(tf.convert_to_tensor, arguments))


class PlainGraph:
    """TensorFlow's own kernels: the reference for the other engines, and the only one for any shape."""

    def __init__(self, program: Program) -> None:
        self._program = program

    @cached_property
    def _whole(self) -> Function:
        program = self._program
        return Function(program, program.whole, program.signature([spec.shape for spec in program.inputs]))

    @cached_property
    def _head(self) -> Function:
        program = self._program
        trunk = tf.function(lambda *inputs: program.trunk(inputs), autograph=False)
        cut = [tf.TensorSpec(one.shape, one.dtype) for one in trunk.get_concrete_function(*program.inputs).outputs]
        questions = tf.TensorSpec((program.inputs[0].shape[0], len(Question._fields)))
        return Function(
            program,
            lambda *arguments: program.head(arguments[2:], arguments[0], arguments[1]),
            [questions, program.mask, *cut],
        )

    def __call__(self, inputs: list[Array], questions: Array, keep_cut: bool) -> tuple[list[Array], list[Any]]:
        answers, cut = self._whole(*inputs, questions)
        return _to_host(answers), cut

    def head(self, cut: list[Any], questions: Array, mask: Array | None = None) -> list[Array]:
        """Answers further questions from a cut that any engine made."""
        mask_or_none = self._no_mask if mask is None else mask
        return _to_host(self._head(questions, mask_or_none, *cut))

    @cached_property
    def _no_mask(self) -> tf.Tensor:
        return tf.fill([1] * self._program.mask.shape.rank, -1.0)


class Xla:
    """Trunk, head and map as one XLA computation, whose only results are the answers."""

    def __init__(self, program: Program, shapes: Shapes) -> None:
        signature = program.signature(shapes)
        self.answers = Function(program, lambda *arguments: program.whole(*arguments)[0], signature, xla=True)
        operations = self.answers.concrete.graph.get_operations()
        if program.device.startswith("CPU") and any(op.type == "MaxPool3DGrad" for op in operations):
            raise NotImplementedError("it breaks ties in 3-D max pooling otherwise than TensorFlow's CPU kernel")
        self._with_cut = Function(program, program.whole, signature, xla=True)

    def __call__(self, inputs: list[Array], questions: Array, keep_cut: bool) -> tuple[list[Array], list[Any]]:
        answers, cut = self._with_cut(*inputs, questions) if keep_cut else (self.answers(*inputs, questions), [])
        return _to_host(answers), cut


def _to_host(tensors: list[tf.Tensor]) -> list[Array]:
    return [tensor.numpy() for tensor in tensors]
