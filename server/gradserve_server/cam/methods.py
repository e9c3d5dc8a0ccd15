"""Methods: each turns activations `A` and their gradients `g` into a signed map.

(batch, position, channel) in, (batch, position) out.
"""

import math
from collections.abc import Callable

import tensorflow as tf

_VANISHING = 1e-6


def gradcam(activations: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
    """Weight each channel by its mean gradient (Selvaraju et al. 2017, eq. 1)."""
    return _weighted(activations, tf.reduce_mean(gradients, axis=1))


def gradcam_plus_plus(activations: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
    """Weight each channel by the sum of g / (2 + g·ΣA) over positions with g > 0 (Chattopadhay et al. 2018).

    This is the closed form for the exponential of the logit. A term whose denominator vanishes counts as 0.
    """
    positive = tf.nn.relu(gradients)
    denominator = 2 + positive * tf.reduce_sum(activations, axis=1, keepdims=True)
    terms = tf.where(tf.abs(denominator) > _VANISHING, positive / denominator, 0.0)
    return _weighted(activations, tf.reduce_sum(terms, axis=1))


def xgradcam(activations: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
    """Weight each channel by Σ(A·g) / ΣA, or by 0 where ΣA is 0 (Fu et al. 2020)."""
    products = tf.reduce_sum(activations * gradients, axis=1)
    return _weighted(
        activations, tf.math.divide_no_nan(products, tf.reduce_sum(activations, axis=1))
    )


def hirescam(activations: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
    """Sum A·g over channels (Draelos and Carin 2020)."""
    return tf.reduce_sum(activations * gradients, axis=2)


def layercam(activations: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
    """Sum A·relu(g) over channels (Jiang et al. 2021)."""
    return hirescam(activations, tf.nn.relu(gradients))


def ablationcam(activations: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """Weight each channel by (y - y without it) / |y| (Desai and Ramaswamy 2020).

    In place of gradients it takes (batch, 1, 1 + channel): y, and then y with each channel zeroed.
    """
    whole = scores[:, 0, :1]
    return _weighted(
        activations, (whole - scores[:, 0, 1:]) / tf.where(whole == 0, 1.0, tf.abs(whole))
    )


def eigencam(activations: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
    """Project A, centred, on its first principal component (Muhammad and Yeasin 2020). It ignores the class.

    The sign is the one that puts the heat where the activations are stronger, by their squared length.
    """
    finite = tf.reduce_all(tf.math.is_finite(activations), axis=[1, 2])[:, None]
    # In 64 bits, since the Gram matrix squares the rounding error.
    exact = tf.cast(tf.where(finite[:, None], activations, 0.0), tf.float64)
    centred = exact - tf.reduce_mean(exact, axis=1, keepdims=True)

    def by_position() -> tf.Tensor:
        values, vectors = tf.linalg.eigh(tf.matmul(centred, centred, transpose_b=True))
        return vectors[..., -1] * tf.sqrt(tf.nn.relu(values[:, -1:]))

    def by_channel() -> tf.Tensor:
        return _weighted(
            centred, tf.linalg.eigh(tf.matmul(centred, centred, transpose_a=True))[1][..., -1]
        )

    projection = tf.cond(tf.shape(centred)[1] < tf.shape(centred)[2], by_position, by_channel)
    agreement = tf.reduce_sum(
        projection * tf.reduce_sum(exact * exact, axis=2), axis=1, keepdims=True
    )
    return tf.where(
        finite, tf.cast(tf.where(agreement < 0, -projection, projection), tf.float32), math.inf
    )


DEFAULT_METHOD, ABLATION, CLASS_BLIND = "gradcam", "ablationcam", "eigencam"
METHODS: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    DEFAULT_METHOD: gradcam,
    "gradcam++": gradcam_plus_plus,
    "xgradcam": xgradcam,
    "hirescam": hirescam,
    "layercam": layercam,
    ABLATION: ablationcam,
    CLASS_BLIND: eigencam,
}


def rectify(signed: tf.Tensor, normalize: tf.Tensor) -> tf.Tensor:
    """Keeps the positive part and, in the rows where `normalize` is 1, divides it by its maximum.

    There is no epsilon, so a map of tiny values still peaks at 1, and a blank one stays zero.
    """
    positive = tf.nn.relu(signed)
    peak = tf.reduce_max(positive, axis=1, keepdims=True)
    return positive / tf.where(peak * normalize > 0, peak, 1.0)


def _weighted(activations: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(weights[:, None] * activations, axis=2)
