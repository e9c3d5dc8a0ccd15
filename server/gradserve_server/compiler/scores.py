"""Which number is explained: from a model's output to the seed of its gradient.

`logits` and `outputs` are (batch, position, unit). Each field of `asked` has a value per sample.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from gradserve_server.cam.tasks import FOREGROUND, NO_CLASS, Question, Scoring

# Below this, the angle to a vector is mostly rounding, and a map of it would be noise.
_SMALLEST_ANGLE = 1e-3


class Selection(NamedTuple):
    """The number that was chosen for each sample."""

    seed: tf.Tensor
    """The derivative of the score by the logits: (batch, position, unit)."""
    ranking: tf.Tensor
    """Higher for a better class: (batch, class)."""
    target: tf.Tensor
    score: tf.Tensor
    weights: tf.Tensor
    """What each class at each position adds to the number explained: (batch, position, class)."""


def select(
    scoring: Scoring,
    logits: tf.Tensor,
    outputs: tf.Tensor,
    asked: Question,
    mask: tf.Tensor | None,
) -> Selection:
    """Chooses a class. `mask` is (batch, position, 1), and negative where a sample has none."""
    margins = _margins(scoring, logits, outputs)
    outputs = _by_class(scoring, outputs)
    has_members = scoring.dense and scoring.task.has_classes
    members = _members(scoring, margins) if has_members else None
    ranking = tf.reduce_sum(margins if members is None else members, axis=1)

    classes = tf.range(scoring.classes, dtype=tf.float32)
    is_rival = tf.reshape(asked.rival, [-1, 1]) == classes
    candidates = tf.where(is_rival, tf.float32.min, ranking)
    if has_members:
        # Half a position beats every class that has none, and loses to every class that has one.
        skips_background = (tf.reshape(asked.target, [-1, 1]) == FOREGROUND) & (classes == 0)
        candidates = tf.where(skips_background, tf.minimum(candidates, 0.5), candidates)
    top = tf.argmax(candidates, axis=1, output_type=tf.int32)
    target = tf.where(asked.target < 0, tf.cast(top, tf.float32), asked.target)

    # The positions and the classes that count, for and against: (batch, position, class).
    chosen = tf.cast(target[:, None, None] == classes, tf.float32)
    against = tf.cast(is_rival, tf.float32)[:, None]
    if scoring.dense:
        region = tf.ones_like(outputs) if members is None else members
        chosen *= region if mask is None else tf.where(mask < 0, region, mask)
        against *= tf.reduce_sum(chosen, axis=2, keepdims=True)
    score = tf.reduce_sum(chosen * outputs, axis=[1, 2])
    if scoring.dense:
        score /= tf.maximum(tf.reduce_sum(chosen, axis=[1, 2]), 1)
    weights = chosen - against
    seed = weights[:, :, 1:] - weights[:, :, :1] if scoring.two_sided else weights
    return Selection(seed, ranking, target, score, weights)


def select_similarity(chosen: Selection, outputs: tf.Tensor, vector: tf.Tensor) -> Selection:
    """Chooses the cosine to `vector` instead, for the samples whose vector is not all zeros."""
    has_vector = tf.reduce_any(vector != 0, axis=1)
    cosine, slope = _cosine(outputs[:, 0], vector)
    return chosen._replace(
        seed=tf.where(has_vector[:, None, None], slope[:, None], chosen.seed),
        target=tf.where(has_vector, float(NO_CLASS), chosen.target),
        score=tf.where(has_vector, cosine, chosen.score),
    )


def value(
    scoring: Scoring,
    logits: tf.Tensor,
    outputs: tf.Tensor,
    asked: Question,
    chosen: Selection,
    vector: tf.Tensor,
) -> tf.Tensor:
    """The number that was `chosen` for one sample, read from each of a batch of predictions."""
    of_logits = tf.reduce_sum(tf.math.multiply_no_nan(logits, chosen.seed), axis=[1, 2])
    by_class = _by_class(scoring, outputs)
    of_outputs = tf.reduce_sum(tf.math.multiply_no_nan(by_class, chosen.weights), axis=[1, 2])
    if scoring.is_vector:
        cosine, _ = _cosine(outputs[:, 0], vector)
        of_outputs = tf.where(chosen.target == NO_CLASS, cosine, of_outputs)
    return asked.logit_weight * of_logits + asked.output_weight * of_outputs


def _margins(scoring: Scoring, logits: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """Higher for a better class. Where there is a threshold, it is at 0."""
    margins = outputs if scoring.ranks_by_output else logits
    if scoring.has_threshold and scoring.ranks_by_output and scoring.activation:
        margins -= scoring.threshold
    elif scoring.has_threshold:
        margins -= math.log(scoring.threshold / (1 - scoring.threshold))
    if not scoring.two_sided:
        return margins
    positive = tf.cast(margins >= 0, tf.float32)
    return tf.concat([1 - positive, positive], axis=2)


def _by_class(scoring: Scoring, outputs: tf.Tensor) -> tf.Tensor:
    """Gives a single unit its negative class."""
    if not scoring.two_sided:
        return outputs
    negative = 1 - outputs if scoring.activation else -outputs
    return tf.concat([negative, outputs], axis=2)


def _members(scoring: Scoring, margins: tf.Tensor) -> tf.Tensor:
    """1 where a position is predicted as a class."""
    if scoring.activation == "Sigmoid" and not scoring.two_sided:
        return tf.cast(margins >= 0, tf.float32)
    return tf.one_hot(tf.argmax(margins, axis=2, output_type=tf.int32), scoring.classes)


def _cosine(embedding: tf.Tensor, vector: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The cosine to a vector of length 1, and its derivative by the embedding."""
    length = tf.norm(embedding, axis=1, keepdims=True)
    direction = tf.math.divide_no_nan(embedding, length)
    cosine = tf.reduce_sum(direction * vector, axis=1, keepdims=True)
    across = vector - cosine * direction
    across = tf.where(tf.norm(across, axis=1, keepdims=True) < _SMALLEST_ANGLE, 0.0, across)
    return cosine[:, 0], tf.math.divide_no_nan(across, length)
