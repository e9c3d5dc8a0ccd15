"""Which number is explained: from a model's output to the seed of its gradient."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import tensorflow as tf

Task = Literal["classification", "multilabel", "binary", "regression", "segmentation"]
TOP_CLASS = -1


class Question(NamedTuple):
    """One sample's options. They travel as a row of floats, so that no option causes a compilation."""

    target: int
    logit_weight: float
    output_weight: float
    normalize: bool


class Selection(NamedTuple):
    seed: tf.Tensor
    """The derivative of the score by the logits: (batch, position, unit)."""
    ranking: tf.Tensor
    """Higher for a better class: (batch, class)."""
    target: tf.Tensor
    score: tf.Tensor


@dataclass(frozen=True)
class Scoring:
    """How to read one output. `activation` is the final softmax or sigmoid, if there is one."""

    task: Task
    units: int
    activation: str | None
    threshold: float
    dense: bool
    """Whether there is a prediction at each of several positions."""

    @property
    def two_sided(self) -> bool:
        """Whether a single unit stands for two classes."""
        return self.units == 1 and self.task != "regression"

    @property
    def classes(self) -> int:
        return 2 if self.two_sided else self.units

    def select(self, logits: tf.Tensor, outputs: tf.Tensor, wanted: tf.Tensor, mask: tf.Tensor | None) -> Selection:
        """`logits` and `outputs` are (batch, position, unit). `wanted` is a class or TOP_CLASS per sample.

        `mask` is (batch, position, 1), with negative values where a sample has none.
        """
        margins = logits
        if self.two_sided or self.activation == "Sigmoid":
            margins = logits - math.log(self.threshold / (1 - self.threshold))
        if self.two_sided:
            positive = tf.cast(margins >= 0, tf.float32)
            margins = tf.concat([1 - positive, positive], axis=2)
            outputs = tf.concat([1 - outputs if self.activation else -outputs, outputs], axis=2)

        if self.dense and self.task != "regression":
            members = self._members(margins)
            ranking = tf.reduce_sum(members, axis=1)
        else:
            members, ranking = None, tf.reduce_sum(margins, axis=1)
        top = tf.cast(tf.argmax(ranking, axis=1, output_type=tf.int32), tf.float32)
        target = tf.where(wanted < 0, top, wanted)
        # The positions and the class that count: (batch, position, class).
        chosen = tf.cast(target[:, None, None] == tf.range(self.classes, dtype=tf.float32), tf.float32)
        if self.dense:
            region = tf.ones_like(outputs) if members is None else members
            chosen *= region if mask is None else tf.where(mask < 0, region, mask)
        score = tf.reduce_sum(chosen * outputs, axis=[1, 2])
        if self.dense:
            score /= tf.maximum(tf.reduce_sum(chosen, axis=[1, 2]), 1)
        seed = chosen[:, :, 1:] - chosen[:, :, :1] if self.two_sided else chosen
        return Selection(seed, ranking, target, score)

    def _members(self, margins: tf.Tensor) -> tf.Tensor:
        """1 where a position is predicted as a class."""
        if self.activation == "Sigmoid" and not self.two_sided:
            return tf.cast(margins >= 0, tf.float32)
        return tf.one_hot(tf.argmax(margins, axis=2, output_type=tf.int32), self.classes)
