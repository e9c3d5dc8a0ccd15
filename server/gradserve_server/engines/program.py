"""What an engine is given, and what it must offer."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server.cam.scores import Question

Shapes = Sequence[Sequence[int | None]]
_TIMING_SECONDS = 0.15
_TIMING_RUNS = range(3, 100)


@dataclass(frozen=True)
class Program:
    """A model cut at one layer, as two functions that add ops to whatever is being traced."""

    model: str
    key: str
    """Differs between any two programs that could give different answers."""
    structure: str
    """As `key`, but the same for two trainings of one architecture."""
    device: str
    inputs: list[tf.TensorSpec]
    mask: tf.TensorSpec
    answer_count: int
    trunk: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]
    """From the inputs to the cut: the layer's activations, and whatever else the head reads."""
    head: Callable[[Sequence[tf.Tensor], tf.Tensor, tf.Tensor | None], list[tf.Tensor]]
    """From the cut, questions and a mask to the answers: maps, (target, score), ranking, every output."""

    def signature(self, shapes: Shapes) -> list[tf.TensorSpec]:
        """The inputs at these shapes, batch axis included, and then the questions."""
        inputs = [tf.TensorSpec(shape, spec.dtype) for spec, shape in zip(self.inputs, shapes, strict=True)]
        return [*inputs, tf.TensorSpec((shapes[0][0], len(Question._fields)))]

    def whole(self, *arguments: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """From the signature's tensors to the answers and the cut."""
        cut = self.trunk(arguments[:-1])
        return self.head(cut, arguments[-1], None), cut


class Executable(Protocol):
    """A program built for one engine. It serves one caller at a time."""

    def __call__(self, inputs: list[Array], questions: Array, keep_cut: bool) -> tuple[list[Array], list[Any]]:
        """Returns the answers and, if asked, the cut."""


def sample_questions(count: int, sign: float = 1) -> Array:
    return np.tile(np.array(Question(0, sign, 0, False), np.float32), (count, 1))


def best_seconds(executable: Executable, inputs: list[Array]) -> float:
    """The shortest of several runs, since other work on the machine only ever adds time."""
    questions = sample_questions(len(inputs[0]))
    times: list[float] = []
    while len(times) < _TIMING_RUNS.start or (sum(times) < _TIMING_SECONDS and len(times) < _TIMING_RUNS.stop):
        start = time.perf_counter()
        executable(inputs, questions, False)
        times.append(time.perf_counter() - start)
    return min(times)


def difference(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest error in any tensor, relative to that tensor's largest value."""
    worst = 0.0
    for one, other in zip(actual, expected, strict=True):
        got, wanted = np.asarray(one, np.float64), np.asarray(other, np.float64)
        if got.shape != wanted.shape or not np.array_equal(np.isfinite(got), finite := np.isfinite(wanted)):
            return np.inf
        if error := np.abs(got[finite] - wanted[finite]).max(initial=0):
            worst = max(worst, error / max(np.abs(wanted[finite]).max(), np.abs(got[finite]).max()))
    return float(worst)
