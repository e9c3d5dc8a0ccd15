"""Skips pixels that nothing reads.

A 1x1 convolution of stride 2 reads one pixel in four. Where nothing else reads its input, the
layers before it need compute only those pixels. The result is the same; in Keras's ResNets it is a
tenth less work.

A node is called sparse here if only the even rows and columns of its output are read.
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
    """Returns a builder like `build`, under which each sparse node has a half-sized output."""
    sparse = _sparse_nodes(graph)

    def build_sparse(node: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        if node.op == "Conv2D" and producer(node.input[0]) in sparse:
            image, kernel = operands  # The image is already halved, and the kernel is 1x1.
            return [tf.nn.conv2d(image, kernel, strides=1, padding="VALID")]
        if node.name not in sparse:
            return build(node, operands)
        if node.op == "Conv2D":
            return [_halving_convolution(node, *operands)]
        halved_operands = []
        for tensor, operand in zip(node.input, operands, strict=True):
            if producer(tensor) not in sparse:
                operand = _halved(operand)
            halved_operands.append(operand)
        return build(node, halved_operands)

    return build_sparse


def _sparse_nodes(graph: Graph) -> set[str]:
    """Names the sparse nodes that can skip the other pixels. It works back from the outputs."""
    sparse: set[str] = set()
    for name, node in reversed(graph.nodes.items()):
        tensor = f"{name}:0"
        if name not in graph.data_nodes or tensor in graph.outputs or not _can_halve(node):
            continue
        readers = graph.consumers.get(tensor, [])
        if readers and all(_reads_sparsely(graph, reader, tensor, sparse) for reader in readers):
            sparse.add(name)
    return sparse


def _reads_sparsely(graph: Graph, reader: Node, tensor: str, sparse: set[str]) -> bool:
    """Whether `reader` needs only the even rows and columns of `tensor`."""
    if reader.op != "Conv2D":
        return reader.name in sparse
    has_stride_2 = list(reader.attr["strides"].list.i) == _HALVING and _is_plain(reader)
    if not has_stride_2 and reader.name not in sparse:
        return False
    return reader.input[0] == tensor and _is_one_by_one(graph, reader)


def _can_halve(node: Node) -> bool:
    """Whether a node can compute its even rows and columns alone."""
    if node.op == "Conv2D":
        return is_unit_stride(node) and _is_plain(node)
    if "data_format" in node.attr and node.attr["data_format"].s != b"NHWC":
        return False
    if node.op == "FusedBatchNormV3":
        return not node.attr["is_training"].b
    return node.op in _POINTWISE


def _is_plain(convolution: Node) -> bool:
    """Whether a convolution has its channels last, and SAME or VALID padding."""
    return (
        convolution.attr["padding"].s != b"EXPLICIT"
        and convolution.attr["data_format"].s == b"NHWC"
    )


def _is_one_by_one(graph: Graph, convolution: Node) -> bool:
    kernel = graph.node_of(convolution.input[1])
    while kernel.op in ("Identity", "Cast"):
        kernel = graph.node_of(kernel.input[0])
    if kernel.op == "Const":
        shape = [axis.size for axis in kernel.attr["value"].tensor.tensor_shape.dim]
    elif kernel.name in graph.weights:
        shape = graph.weights[kernel.name].shape
    else:
        return False
    return tuple(shape[:2]) == (1, 1)


def _halving_convolution(node: Node, image: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Computes the even rows and columns of a convolution of stride 1."""
    if node.attr["padding"].s == b"SAME":  # At stride 2, SAME would pad other sides.
        margins = [[(size - 1) // 2, size // 2] for size in kernel.shape[:2]]
        image = tf.pad(image, [[0, 0], *margins, [0, 0]])
    return tf.nn.conv2d(image, kernel, _HALVING, "VALID")


def _halved(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the even rows and columns of an operand, unless it is broadcast over both."""
    shape = [1] * (4 - tensor.shape.rank) + tensor.shape.as_list()
    height, width, channels = shape[1:4]
    if height == width == 1:
        return tensor
    # XNNPACK has no strided slice.
    ones = np.ones((1, 1, channels, 1), tensor.dtype.as_numpy_dtype)
    return tf.nn.depthwise_conv2d(tf.reshape(tensor, shape), ones, _HALVING, "VALID")
