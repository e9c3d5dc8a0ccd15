"""What an engine is given, and what it must offer."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server.compiler.scores import Question

Cut = Sequence[Any]
"""The layer's activations, and whatever else the head reads: arrays, or tensors on the device."""
Head = Callable[[Cut, Array, bool], list[Any]]
"""From a cut and questions to the answers and then, if asked, the three views."""
VIEWS = 3
_TIMING_SECONDS = 0.05
_TIMING_RUNS = range(3, 100)
_HEAD_TOLERANCE = 5e-5


class Halves(Protocol):
    """A model cut at one layer, as functions that add ops to whatever is being traced."""

    def trunk(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """From the inputs to the cut. If the model has guarded lookups, their stray ids come last."""

    def head(
        self,
        cut: Cut,
        questions: tf.Tensor,
        mask: tf.Tensor | None = None,
        vector: tf.Tensor | None = None,
    ) -> list[tf.Tensor]:
        """Returns the answers, and then the views.

        The answers are Grad-CAM's maps, (target, score, whether there is no gradient, stray ids...), the ranking and
        every output. The views are 1 at the positions that are not masked, as (batch, position or 1), and the
        activations and their gradients, as (batch, position, channel).
        """

    def ablated(
        self, cut: Cut, question: tf.Tensor, mask: tf.Tensor, vector: tf.Tensor, dropped: tf.Tensor
    ) -> tf.Tensor:
        """One sample's score once for each row of `dropped`, which is 1 at the channels to zero."""

    @property
    def weights(self) -> list[Any]:
        """All that differs between two trainings of one architecture."""

    def with_weights(self, weights: Sequence[Any]) -> "Halves": ...


@dataclass(frozen=True)
class Program:
    model: str
    key: str
    """Differs between any two programs that could give different answers."""
    trunk_key: str
    """The same for each output that is explained at one layer."""
    structure: str
    """The same for programs that differ only in their weights."""
    device: str
    inputs: list[tf.TensorSpec]
    mask: tf.TensorSpec
    channels: int
    head_growth: float
    """How many values the head computes for each value of the cut."""
    halves: Halves


@dataclass(frozen=True)
class Executable:
    """A program built for one engine. Threads may share it."""

    trunk: Callable[[list[Array]], Cut]
    head: Head
    fused: Callable[[list[Array], Array], list[Array]] | None = None
    """Both at once, where that is faster."""
    may_wait: bool = True
    """Whether it uses TensorFlow's threads, which another model or an ablation can keep busy."""

    def answer(self, inputs: list[Array], questions: Array) -> list[Array]:
        return (
            self.fused(inputs, questions)
            if self.fused
            else self.head(self.trunk(inputs), questions, False)
        )


def questions_spec(batch: int | None) -> tf.TensorSpec:
    return tf.TensorSpec((batch, len(Question._fields)))


def specs_of(tensors: Sequence[Any]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(one.shape, one.dtype) for one in tensors]


def weight_count(weights: Iterable[Any]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def sample_questions(count: int, sign: float = 1) -> Array:
    return np.tile(np.array(Question(0, sign, 0, False), np.float32), (count, 1))


def best_seconds(run: Callable[[], object]) -> float:
    """The shortest of several runs, since other work on the machine only ever adds time."""
    times: list[float] = []
    while len(times) < _TIMING_RUNS.start or (
        sum(times) < _TIMING_SECONDS and len(times) < _TIMING_RUNS.stop
    ):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def heads_agree(one: Head, other: Head, cut: Cut, batch: int) -> bool:
    """Compares maps and gradients from the same activations, for both signs, since one sign's map may be blank."""

    def findings(head: Head) -> list[Array]:
        positive, negative = (head(cut, sample_questions(batch, sign), True) for sign in (1, -1))
        return [np.stack([positive[0], negative[0]]), positive[-1]]

    return difference(findings(one), findings(other)) <= _HEAD_TOLERANCE


def difference(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest error in any tensor, relative to that tensor's largest value."""
    worst = 0.0
    for one, other in zip(actual, expected, strict=True):
        got, wanted = np.asarray(one, np.float64), np.asarray(other, np.float64)
        if got.shape != wanted.shape or not np.array_equal(
            np.isfinite(got), finite := np.isfinite(wanted)
        ):
            return np.inf
        if error := np.abs(got[finite] - wanted[finite]).max(initial=0):
            worst = max(worst, error / max(np.abs(wanted[finite]).max(), np.abs(got[finite]).max()))
    return float(worst)
