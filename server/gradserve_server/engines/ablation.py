"""Scores a sample with each channel of the layer zeroed in turn, in batches of bounded size."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server.engines.base import Cut, Program, difference, sample_questions
from gradserve_server.engines.reference import PlainGraph

_VALUES_PER_RUN = 2**23
_MAX_ROWS = 256
_OWN_COPIES = 4  # Of the activations: repeated, the mask in two layouts, and their product.
_TOLERANCE = 1e-4


class Ablation:
    """`trial_cut` makes the cut of a plausible sample."""

    def __init__(self, program: Program, plain: PlainGraph, trial_cut: Callable[[], Cut]) -> None:
        self._program, self._plain, self._trial_cut = program, plain, trial_cut

    def scores(
        self,
        cut: Cut,
        question: Array,
        mask: Array | None,
        vector: Array | None,
        go_on: Callable[[], None],
    ) -> Array:
        """Returns the whole score, and then the score without each channel. `go_on` raises to give up."""
        channels = self._program.channels
        values = sum(math.prod(tensor.shape) for tensor in cut) * (
            self._program.head_growth + _OWN_COPIES
        )
        rows = (
            int(np.clip(_VALUES_PER_RUN // max(values, 1), 1, _MAX_ROWS))
            if self.runs_in_batches
            else 1
        )
        with tf.device(self._program.device):
            cut = [tf.identity(tensor) for tensor in cut]
        scores = []
        for first in range(-1, channels, rows):
            go_on()
            dropped = np.eye(
                rows, channels, first, np.float32
            )  # One size of batch, so that all round alike.
            scores.append(self._plain.ablated(cut, question, mask, vector, dropped))
        return np.concatenate(scores)[: 1 + channels]

    @functools.cached_property
    def runs_in_batches(self) -> bool:
        """False for a head that has a fixed batch size or mixes its samples, or a cut with another axis first."""
        cut, question = self._trial_cut(), sample_questions(1)
        dropped = (np.arange(self._program.channels) % 3 < np.arange(3)[:, None]).astype(np.float32)
        singly = [self._plain.ablated(cut, question, None, None, row[None]) for row in dropped]
        try:
            together = self._plain.ablated(cut, question, None, None, dropped)
        except tf.errors.OpError:
            return False
        return difference([together], [np.concatenate(singly)]) <= _TOLERANCE
