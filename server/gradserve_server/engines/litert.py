"""The LiteRT engine: the whole program where that converts, else its trunk and then TensorFlow's head."""

import contextlib
from collections.abc import Callable
from typing import Any

import loky
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from gradserve.results import Array
from gradserve_server import metrics
from gradserve_server.engines import cache
from gradserve_server.engines.conversion import Unconvertible, convert
from gradserve_server.engines.functions import PlainGraph
from gradserve_server.engines.program import Executable, Program, best_seconds, difference, sample_questions
from gradserve_server.flattening import flatten

_HEAD_TOLERANCE = 5e-5
_WORTH_THREADS_SECONDS = 0.002
_REFUSED = b"refused:"


class _Model:
    """An interpreter, with its tensors' indices looked up once."""

    def __init__(self, content: bytes, threads: int) -> None:
        self._interpreter = Interpreter(model_content=content, num_threads=threads)
        self._interpreter.allocate_tensors()
        self._inputs = [details["index"] for details in self._interpreter.get_input_details()]
        self.outputs = [details["index"] for details in self._interpreter.get_output_details()]

    def run(self, arguments: list[Array], outputs: list[int]) -> list[Array]:
        for index, argument in zip(self._inputs, arguments, strict=True):
            self._interpreter.set_tensor(index, argument)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index) for index in outputs]


class Whole:
    def __init__(self, model: _Model, answer_count: int) -> None:
        self._model = model
        self._answer_count = answer_count

    def __call__(self, inputs: list[Array], questions: Array, keep_cut: bool) -> tuple[list[Array], list[Any]]:
        outputs = self._model.outputs if keep_cut else self._model.outputs[: self._answer_count]
        results = self._model.run([*inputs, questions], outputs)
        return results[: self._answer_count], results[self._answer_count :]


class TrunkOnly:
    def __init__(self, model: _Model, plain: PlainGraph) -> None:
        self._model = model
        self._plain = plain

    def __call__(self, inputs: list[Array], questions: Array, keep_cut: bool) -> tuple[list[Array], list[Any]]:
        cut = self._model.run(inputs, self._model.outputs)
        return self._plain.head(cut, questions), cut


def build(program: Program, plain: PlainGraph, probe: list[Array]) -> Executable:
    """Builds for the shapes of `probe`, batch axis included."""
    signature = program.signature([array.shape for array in probe])
    with contextlib.suppress(Unconvertible, RuntimeError, ValueError):
        content = _converted(program, "whole", lambda *inputs: tf.nest.flatten(program.whole(*inputs)), signature)
        whole = _fastest(lambda threads: Whole(_Model(content, threads), program.answer_count), probe)
        if _head_agrees(whole, plain, probe):
            return whole
    content = _converted(program, "trunk", lambda *inputs: program.trunk(inputs), signature[:-1])
    return _fastest(lambda threads: TrunkOnly(_Model(content, threads), plain), probe)


def _converted(program: Program, part: str, body: Callable[..., Any], signature: list[tf.TensorSpec]) -> bytes:
    key = (program.key, part, signature)
    if (content := cache.read(*key)) is None:
        function = tf.function(body, autograph=False).get_concrete_function(*signature)
        try:
            content = convert(flatten(function, program.device), signature)
        except Unconvertible as error:
            content = _REFUSED + str(error).encode()
        cache.write(content, *key)
    if content.startswith(_REFUSED):
        raise Unconvertible(content.removeprefix(_REFUSED).decode())
    metrics.COMPILATIONS.labels(program.model, "litert").inc()
    return content


def _fastest(with_threads: Callable[[int], Executable], probe: list[Array]) -> Executable:
    parallel = with_threads(loky.cpu_count())
    if (seconds := best_seconds(parallel, probe)) > _WORTH_THREADS_SECONDS:
        return parallel
    # In a server the other cores are busy with the transport, so threads must win clearly.
    serial = with_threads(1)
    return serial if best_seconds(serial, probe) < 1.5 * seconds + 0.0001 else parallel


def _head_agrees(whole: Executable, plain: PlainGraph, probe: list[Array]) -> bool:
    """Gives both heads the same activations, and both signs, since one sign's map may be blank."""
    maps, expected = [], []
    for sign in (1, -1):
        questions = sample_questions(len(probe[0]), sign)
        answers, cut = whole(probe, questions, True)
        maps.append(answers[0])
        expected.append(plain.head(cut, questions)[0])
    return difference([np.stack(maps)], [np.stack(expected)]) <= _HEAD_TOLERANCE
