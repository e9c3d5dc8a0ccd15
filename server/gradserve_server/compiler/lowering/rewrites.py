"""Rebuilds a graph's ops for LiteRT: those that it lacks, and those that can be done with less work."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from gradserve_server.compiler.graph.graph import Builder, Graph
from gradserve_server.compiler.graph.ops import Node, copy_op, portable_max_pool
from gradserve_server.compiler.lowering.subsampling import skipping_unread_pixels
from gradserve_server.compiler.lowering.winograd import winograd


def lowering(graph: Graph) -> Builder:
    return skipping_unread_pixels(graph, _build)


def _build(node: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    replacement = _REPLACEMENTS[node.op](node, operands) if node.op in _REPLACEMENTS else None
    return copy_op(node, operands) if replacement is None else [replacement]


def _relu_gradient(node: Node, operands: list[tf.Tensor]) -> tf.Tensor:
    gradient, features = operands
    return gradient * tf.cast(features > 0, gradient.dtype)


def _relu6_gradient(node: Node, operands: list[tf.Tensor]) -> tf.Tensor:
    gradient, features = operands
    return gradient * tf.cast((features > 0) & (features < 6), gradient.dtype)


def _sigmoid_gradient(node: Node, operands: list[tf.Tensor]) -> tf.Tensor:
    output, gradient = operands
    return gradient * output * (1 - output)


def _tanh_gradient(node: Node, operands: list[tf.Tensor]) -> tf.Tensor:
    output, gradient = operands
    return gradient * (1 - output * output)


def _rsqrt_gradient(node: Node, operands: list[tf.Tensor]) -> tf.Tensor:
    output, gradient = operands
    return -0.5 * gradient * output * output * output


def _average_pool_gradient(node: Node, operands: list[tf.Tensor]) -> tf.Tensor | None:
    shape, gradient = tf.get_static_value(operands[0]), operands[1]
    if shape is None or (window := _window(node, shape, gradient)) is None:
        return None
    return _padded(_spread(gradient / (window[0] * window[1]), window), shape)


def _max_pool_gradient(node: Node, operands: list[tf.Tensor]) -> tf.Tensor | None:
    """As in TensorFlow, a window's gradient goes to the first of its largest values."""
    features, pooled, gradient = operands
    if (window := _window(node, features.shape, gradient)) is None:
        return None
    largest = _spread(pooled, window)
    _, height, width, _ = largest.shape
    earliness = np.arange(window[0] * window[1], 0, -1, dtype=np.float32).reshape(*window, 1)
    rank = _at_least(features[:, :height, :width], largest) * np.tile(
        earliness, [*pooled.shape[1:3], 1]
    )
    is_first = _at_least(rank, _spread(tf.nn.max_pool2d(rank, window, window, "VALID"), window))
    return _padded(is_first * _spread(gradient, window), features.shape)


def _window(node: Node, shape: Sequence[int], gradient: tf.Tensor) -> list[int] | None:
    """The pooling window's size, if the windows neither overlap nor are padded."""
    window = list(node.attr["ksize"].list.i[1:3])
    unpadded = all(
        count * size <= length
        for count, size, length in zip(gradient.shape[1:3], window, shape[1:3], strict=True)
    )
    tiles = (
        window == list(node.attr["strides"].list.i[1:3]) and node.attr["data_format"].s == b"NHWC"
    )
    return window if tiles and unpadded and gradient.dtype == tf.float32 else None


def _spread(pooled: tf.Tensor, window: list[int]) -> tf.Tensor:
    """Repeats each value over its window."""
    batch, rows, columns, channels = pooled.shape
    repeated = tf.reshape(pooled, [batch * rows, 1, columns, 1, channels]) * tf.ones(
        [window[0], 1, window[1], 1]
    )
    return tf.reshape(repeated, [batch, rows * window[0], columns * window[1], channels])


def _at_least(values: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
    return tf.cast(values >= bounds, tf.float32)


def _padded(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tf.pad(
        tensor, [[0, wanted - size] for size, wanted in zip(tensor.shape, shape, strict=True)]
    )


# Each returns None to keep the op as it is.
_REPLACEMENTS: dict[str, Callable[[Node, list[tf.Tensor]], tf.Tensor | None]] = {
    "AvgPoolGrad": _average_pool_gradient,
    "Conv2D": winograd,
    "MaxPool3D": lambda node, operands: portable_max_pool(node, operands[0]),
    "MaxPoolGrad": _max_pool_gradient,
    "Relu6Grad": _relu6_gradient,
    "ReluGrad": _relu_gradient,
    "RsqrtGrad": _rsqrt_gradient,
    "SigmoidGrad": _sigmoid_gradient,
    "TanhGrad": _tanh_gradient,
}
