"""The XLA engine: trunk, head and map as one computation, whose only results are the answers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradserve.results import Array
from gradserve_server import metrics
from gradserve_server.engines.base import (
    VIEWS,
    Cut,
    Executable,
    Halves,
    Program,
    heads_agree,
    questions_spec,
    specs_of,
)
from gradserve_server.engines.reference import Function, PlainGraph, answers_on_host, traced

Part = Callable[[Halves, Sequence[tf.Tensor]], list[tf.Tensor]]

# TensorFlow never frees what XLA has compiled. So the weights are arguments, and a retrained model compiles nothing.
_compiled: dict[str, Any] = {}


def whole(halves: Halves, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return halves.head(halves.trunk(arguments[:-1]), arguments[-1])[:-VIEWS]


def _trunk(halves: Halves, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return halves.trunk(arguments)


def _head(halves: Halves, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return halves.head(arguments[:-1], arguments[-1])


def build(program: Program, plain: PlainGraph, probe: list[Array]) -> Executable:
    """Builds for the shapes of `probe`, batch axis included."""
    inputs, questions = specs_of(probe), questions_spec(len(probe[0]))
    run_trunk = function(program, _trunk, inputs)
    cut = run_trunk(*probe)

    def trunk(inputs: list[Array]) -> Cut:
        return run_trunk(*inputs)

    def head(cut: Cut, questions: Array, views: bool) -> list[Any]:
        return answers_on_host(run_head(*cut, questions), views)

    def fused(inputs: list[Array], questions: Array) -> list[Array]:
        return [tensor.numpy() for tensor in run_whole(*inputs, questions)]

    with contextlib.suppress(tf.errors.OpError):  # Some heads do not compile.
        run_head = function(program, _head, [*specs_of(cut), questions])
        if heads_agree(head, plain.head, cut, len(probe[0])):
            run_whole = function(program, whole, [*inputs, questions])
            return Executable(trunk, head, fused)
    return Executable(trunk, plain.head)


def function(program: Program, part: Part, signature: list[tf.TensorSpec]) -> Function:
    count = len(signature)
    with tf.device(program.device):
        weights = [one if tf.is_tensor(one) else tf.identity(one) for one in program.halves.weights]
    if (
        key := repr((program.structure, program.device, part.__name__, signature))
    ) not in _compiled:
        _compiled[key] = traced(
            lambda *arguments: part(
                program.halves.with_weights(arguments[count:]), arguments[:count]
            ),
            [*signature, *weights],
            program.device,
            xla=True,
        )
        metrics.COMPILATIONS.labels(program.model, "xla").inc()
    return Function(
        _compiled[key], program.device, [getattr(one, "handle", one) for one in weights]
    )
