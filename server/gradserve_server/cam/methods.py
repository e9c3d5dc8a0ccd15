"""Methods: each turns activations and their gradients into a signed map."""

import tensorflow as tf


def gradcam(activations: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
    """Weight each channel by its mean gradient (Selvaraju et al. 2017, eq. 1).

    (batch, position, channel) in, (batch, position) out.
    """
    weights = tf.reduce_mean(gradients, axis=1, keepdims=True)
    return tf.reduce_sum(weights * activations, axis=2)


METHODS = {"gradcam": gradcam}


def rectify(signed: tf.Tensor, normalize: tf.Tensor) -> tf.Tensor:
    """Keeps the positive part and, in the rows where `normalize` is 1, divides it by its maximum.

    There is no epsilon, so a map of tiny values still peaks at 1, and a blank one stays zero.
    """
    positive = tf.nn.relu(signed)
    peak = tf.reduce_max(positive, axis=1, keepdims=True)
    return positive / tf.where(peak * normalize > 0, peak, 1.0)
