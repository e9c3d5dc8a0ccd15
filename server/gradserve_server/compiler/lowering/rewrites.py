"""Rebuilds a graph's ops for LiteRT: those that it lacks, and those that can do less work."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from gradserve_server.compiler.graph.graph import Builder, Graph
from gradserve_server.compiler.graph.ops import Node, copy_op, portable_max_pool
from gradserve_server.compiler.lowering.subsampling import skipping_unread_pixels
from gradserve_server.compiler.lowering.winograd import winograd


def lowering(graph: Graph) -> Builder:
    """Returns a builder for `Graph.replay` that makes the ops to convert to LiteRT."""
    return skipping_unread_pixels(graph, _build)


def _build(node: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    if node.op in _REPLACEMENTS:
        replacement = _REPLACEMENTS[node.op](node, operands)
        if replacement is not None:
            return [replacement]
    return copy_op(node, operands)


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


def _max_pool_3d(node: Node, operands: list[tf.Tensor]) -> tf.Tensor:
    return portable_max_pool(node, operands[0])


def _average_pool_gradient(node: Node, operands: list[tf.Tensor]) -> tf.Tensor | None:
    """Shares each window's gradient equally among its values."""
    shape_tensor, gradient = operands
    input_shape = tf.get_static_value(shape_tensor)
    if input_shape is None:
        return None
    window = _tiling_window(node, input_shape, gradient)
    if window is None:
        return None
    share = gradient / math.prod(window)
    return _padded(_spread(share, window), input_shape)


def _max_pool_gradient(node: Node, operands: list[tf.Tensor]) -> tf.Tensor | None:
    """Gives each window's gradient to the first of its largest values, as TensorFlow does."""
    features, pooled, gradient = operands
    window = _tiling_window(node, features.shape, gradient)
    if window is None:
        return None
    largest = _spread(pooled, window)
    _, height, width, _ = largest.shape
    is_largest = _at_least(features[:, :height, :width], largest)

    # Priorities fall through each window, as [[4, 3], [2, 1]], so a second pooling finds the first.
    countdown = np.arange(math.prod(window), 0, -1, dtype=np.float32).reshape(*window, 1)
    priority = is_largest * np.tile(countdown, [*pooled.shape[1:3], 1])
    top_priority = tf.nn.max_pool2d(priority, window, window, "VALID")
    is_first = _at_least(priority, _spread(top_priority, window))
    return _padded(is_first * _spread(gradient, window), features.shape)


def _tiling_window(node: Node, input_shape: Sequence[int], gradient: tf.Tensor) -> list[int] | None:
    """Returns a pooling window's height and width, or None if the windows overlap or are padded."""
    window = list(node.attr["ksize"].list.i[1:3])
    strides = list(node.attr["strides"].list.i[1:3])
    for count, size, length in zip(gradient.shape[1:3], window, input_shape[1:3], strict=True):
        if count * size > length:
            return None
    if window != strides or node.attr["data_format"].s != b"NHWC" or gradient.dtype != tf.float32:
        return None
    return window


def _spread(pooled: tf.Tensor, window: list[int]) -> tf.Tensor:
    """Repeats each value over its window."""
    batch, rows, columns, channels = pooled.shape
    height, width = window
    cells = tf.reshape(pooled, [batch * rows, 1, columns, 1, channels])
    repeated = cells * tf.ones([height, 1, width, 1])
    return tf.reshape(repeated, [batch, rows * height, columns * width, channels])


def _at_least(values: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
    return tf.cast(values >= bounds, tf.float32)


def _padded(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Adds zeros at the end of each axis, up to `shape`."""
    margins = [[0, wanted - size] for size, wanted in zip(tensor.shape, shape, strict=True)]
    return tf.pad(tensor, margins)


# Each returns None to keep the op as it is.
_REPLACEMENTS: dict[str, Callable[[Node, list[tf.Tensor]], tf.Tensor | None]] = {
    "AvgPoolGrad": _average_pool_gradient,
    "Conv2D": winograd,
    "MaxPool3D": _max_pool_3d,
    "MaxPoolGrad": _max_pool_gradient,
    "Relu6Grad": _relu6_gradient,
    "ReluGrad": _relu_gradient,
    "RsqrtGrad": _rsqrt_gradient,
    "SigmoidGrad": _sigmoid_gradient,
    "TanhGrad": _tanh_gradient,
}
