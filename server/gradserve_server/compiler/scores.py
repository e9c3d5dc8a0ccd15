"""Which number is explained: from a model's output to the seed of its gradient."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import tensorflow as tf

Task = Literal["classification", "multilabel", "binary", "regression", "segmentation"]
TOP_CLASS = NO_CLASS = -1
FOREGROUND = -2
"""As a target: the top class other than 0, if any position has one."""
# Below this, the angle to a vector is mostly rounding, and a map of it would be noise.
_SMALLEST_ANGLE = 1e-3


class Question(NamedTuple):
    """One sample's options. They travel as a row of floats, so that no option causes a compilation."""

    target: int
    logit_weight: float
    output_weight: float
    normalize: bool
    rival: int = NO_CLASS
    """The class whose score is subtracted from the target's."""


class Selection(NamedTuple):
    seed: tf.Tensor
    """The derivative of the score by the logits: (batch, position, unit)."""
    ranking: tf.Tensor
    """Higher for a better class: (batch, class)."""
    target: tf.Tensor
    score: tf.Tensor
    weights: tf.Tensor
    """What each class at each position adds to the number explained: (batch, position, class)."""


@dataclass(frozen=True)
class Scoring:
    """How to read one output. `activation` is the final softmax or sigmoid, if there is one."""

    task: Task
    units: int
    activation: str | None
    threshold: float
    dense: bool
    """Whether there is a prediction at each of several positions."""
    ranks_by_output: bool = field(default=False, repr=False)
    """Whether the logits may favour another class than the output does, as those of an ensemble can."""

    @property
    def two_sided(self) -> bool:
        """Whether a single unit stands for two classes."""
        return self.units == 1 and self.task != "regression"

    @property
    def is_vector(self) -> bool:
        """Whether it can be compared with an embedding."""
        return self.units > 1 and not self.dense

    @property
    def classes(self) -> int:
        return 2 if self.two_sided else self.units

    def select(
        self,
        logits: tf.Tensor,
        outputs: tf.Tensor,
        asked: Question,
        mask: tf.Tensor | None,
        vector: tf.Tensor | None,
    ) -> Selection:
        """`logits` and `outputs` are (batch, position, unit). Each field of `asked` has a value per sample.

        `mask` is (batch, position, 1), with negative values where a sample has none. `vector` is (batch, unit), of
        length 1, or 0 where a sample has none.
        """
        margins = self._margins(logits, outputs)
        outputs = self._by_class(outputs)

        if self.dense and self.task != "regression":
            members = self._members(margins)
            ranking = tf.reduce_sum(members, axis=1)
        else:
            members, ranking = None, tf.reduce_sum(margins, axis=1)
        classes = tf.range(self.classes, dtype=tf.float32)
        is_rival = tf.reshape(asked.rival, [-1, 1]) == classes
        candidates = tf.where(is_rival, tf.float32.min, ranking)
        if members is not None:
            # Half a position beats every class that has none, and loses to every class that has one.
            skips_background = (tf.reshape(asked.target, [-1, 1]) == FOREGROUND) & (classes == 0)
            candidates = tf.where(skips_background, tf.minimum(candidates, 0.5), candidates)
        top = tf.argmax(candidates, axis=1, output_type=tf.int32)
        target = tf.where(asked.target < 0, tf.cast(top, tf.float32), asked.target)
        # The positions and the class that count: (batch, position, class).
        chosen = tf.cast(target[:, None, None] == classes, tf.float32)
        against = tf.cast(is_rival, tf.float32)[:, None]
        if self.dense:
            region = tf.ones_like(outputs) if members is None else members
            chosen *= region if mask is None else tf.where(mask < 0, region, mask)
            against *= tf.reduce_sum(chosen, axis=2, keepdims=True)
        score = tf.reduce_sum(chosen * outputs, axis=[1, 2])
        if self.dense:
            score /= tf.maximum(tf.reduce_sum(chosen, axis=[1, 2]), 1)
        weights = chosen - against
        seed = weights[:, :, 1:] - weights[:, :, :1] if self.two_sided else weights
        if vector is not None and self.is_vector:
            has_vector, (cosine, slope) = (
                tf.reduce_any(vector != 0, axis=1),
                _cosine(outputs[:, 0], vector),
            )
            seed = tf.where(has_vector[:, None, None], slope[:, None], seed)
            target, score = (
                tf.where(has_vector, float(NO_CLASS), target),
                tf.where(has_vector, cosine, score),
            )
        return Selection(seed, ranking, target, score, weights)

    def value(
        self,
        logits: tf.Tensor,
        outputs: tf.Tensor,
        asked: Question,
        chosen: Selection,
        vector: tf.Tensor,
    ) -> tf.Tensor:
        """The number that was `chosen` for one sample, read from each of a batch of altered predictions."""
        of_logits = tf.reduce_sum(tf.math.multiply_no_nan(logits, chosen.seed), axis=[1, 2])
        of_outputs = tf.reduce_sum(
            tf.math.multiply_no_nan(self._by_class(outputs), chosen.weights), axis=[1, 2]
        )
        if self.is_vector:
            of_outputs = tf.where(
                chosen.target == NO_CLASS, _cosine(outputs[:, 0], vector)[0], of_outputs
            )
        return asked.logit_weight * of_logits + asked.output_weight * of_outputs

    def _margins(self, logits: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Higher for a better class. Where there is a threshold, it is at 0."""
        margins = outputs if self.ranks_by_output else logits
        if self.two_sided or self.activation == "Sigmoid":
            is_probability = self.ranks_by_output and self.activation
            margins -= (
                self.threshold
                if is_probability
                else math.log(self.threshold / (1 - self.threshold))
            )
        if not self.two_sided:
            return margins
        positive = tf.cast(margins >= 0, tf.float32)
        return tf.concat([1 - positive, positive], axis=2)

    def _by_class(self, outputs: tf.Tensor) -> tf.Tensor:
        if not self.two_sided:
            return outputs
        return tf.concat([1 - outputs if self.activation else -outputs, outputs], axis=2)

    def _members(self, margins: tf.Tensor) -> tf.Tensor:
        """1 where a position is predicted as a class."""
        if self.activation == "Sigmoid" and not self.two_sided:
            return tf.cast(margins >= 0, tf.float32)
        return tf.one_hot(tf.argmax(margins, axis=2, output_type=tf.int32), self.classes)


def _cosine(embedding: tf.Tensor, vector: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The cosine to a vector of length 1, and its derivative by the embedding."""
    length = tf.norm(embedding, axis=1, keepdims=True)
    direction = tf.math.divide_no_nan(embedding, length)
    cosine = tf.reduce_sum(direction * vector, axis=1, keepdims=True)
    across = vector - cosine * direction
    across = tf.where(tf.norm(across, axis=1, keepdims=True) < _SMALLEST_ANGLE, 0.0, across)
    return cosine[:, 0], tf.math.divide_no_nan(across, length)
