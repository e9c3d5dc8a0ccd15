"""Skips pixels that nothing reads.

A 1x1 convolution of stride 2 reads one pixel in four. Where nothing else reads its input, the layers
before it need compute only those pixels. The result is the same; in Keras's ResNets it is a tenth less work.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gradserve_server.compiler.graph.graph import Builder, Graph, producer
from gradserve_server.compiler.graph.ops import Node
from gradserve_server.compiler.lowering.winograd import is_unit_stride

_POINTWISE = {"AddV2", "BiasAdd", "Identity", "Mul", "Relu", "Relu6", "Sub"}
_HALVING = [1, 2, 2, 1]


def skipping_unread_pixels(graph: Graph, build: Builder) -> Builder:
    sparse = _sparse_nodes(graph)

    def build_sparse(node: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        halved = [producer(tensor) in sparse for tensor in node.input]
        if node.op == "Conv2D" and halved[0]:
            return [tf.nn.conv2d(*operands, 1, "VALID")]
        if node.name not in sparse:
            return build(node, operands)
        if node.op == "Conv2D":
            return [_halving_convolution(node, *operands)]
        return build(
            node,
            [one if done else _halved(one) for one, done in zip(operands, halved, strict=True)],
        )

    return build_sparse


def _sparse_nodes(graph: Graph) -> set[str]:
    """The nodes of whose output only even rows and columns are read."""
    sparse: set[str] = set()

    def reads_sparsely(reader: Node, tensor: str) -> bool:
        if reader.op != "Conv2D":
            return reader.name in sparse
        halves = list(reader.attr["strides"].list.i) == _HALVING and _is_plain(reader)
        return (
            (halves or reader.name in sparse)
            and reader.input[0] == tensor
            and _is_one_by_one(graph, reader)
        )

    for name, node in reversed(graph.nodes.items()):
        readers = graph.consumers.get(tensor := f"{name}:0", [])
        can_halve = _is_pointwise(node) or (
            node.op == "Conv2D" and is_unit_stride(node) and _is_plain(node)
        )
        unread = (
            readers
            and tensor not in graph.outputs
            and all(reads_sparsely(one, tensor) for one in readers)
        )
        if can_halve and unread and name in graph.data_nodes:
            sparse.add(name)
    return sparse


def _is_pointwise(node: Node) -> bool:
    channels_last = "data_format" not in node.attr or node.attr["data_format"].s == b"NHWC"
    normalises = node.op == "FusedBatchNormV3" and not node.attr["is_training"].b
    return channels_last and (node.op in _POINTWISE or normalises)


def _is_plain(convolution: Node) -> bool:
    return (
        convolution.attr["padding"].s != b"EXPLICIT"
        and convolution.attr["data_format"].s == b"NHWC"
    )


def _is_one_by_one(graph: Graph, convolution: Node) -> bool:
    kernel = graph.nodes[producer(convolution.input[1])]
    while kernel.op in ("Identity", "Cast"):
        kernel = graph.nodes[producer(kernel.input[0])]
    if kernel.op == "Const":
        return [axis.size for axis in kernel.attr["value"].tensor.tensor_shape.dim[:2]] == [1, 1]
    return kernel.name in graph.weights and tuple(graph.weights[kernel.name].shape[:2]) == (1, 1)


def _halving_convolution(node: Node, image: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    if node.attr["padding"].s == b"SAME":  # At stride 2, SAME would pad other sides.
        image = tf.pad(
            image, [[0, 0], *([(size - 1) // 2, size // 2] for size in kernel.shape[:2]), [0, 0]]
        )
    return tf.nn.conv2d(image, kernel, _HALVING, "VALID")


def _halved(tensor: tf.Tensor) -> tf.Tensor:
    shape = [1] * (4 - tensor.shape.rank) + tensor.shape.as_list()
    if shape[1] == shape[2] == 1:
        return tensor
    # XNNPACK has no strided slice.
    ones = np.ones((1, 1, shape[3], 1), tensor.dtype.as_numpy_dtype)
    return tf.nn.depthwise_conv2d(tf.reshape(tensor, shape), ones, _HALVING, "VALID")
