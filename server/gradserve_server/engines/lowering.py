"""Ops that LiteRT lacks, written with ops that it has."""

import tensorflow as tf

from gradserve_server.graph import Node, Override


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


OVERRIDES: dict[str, Override] = {
    "Relu6Grad": _relu6_gradient,
    "ReluGrad": _relu_gradient,
    "RsqrtGrad": _rsqrt_gradient,
    "SigmoidGrad": _sigmoid_gradient,
    "TanhGrad": _tanh_gradient,
}
