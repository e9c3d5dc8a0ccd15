"""Adds one op to the function being traced, in a form that every device can run and differentiate."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

Node: TypeAlias = NodeDef

_FIRST_MAXIMUM = "GradserveFirstMaximum"
_CHANNELS_LAST = {b"NCHW": b"NHWC", b"NCDHW": b"NDHWC"}
_TRANSPOSED_CONVOLUTIONS = {"Conv2DBackpropInput", "Conv3DBackpropInputV2"}
_CHANNELS_LAST_ON_CPU = _TRANSPOSED_CONVOLUTIONS | {
    *("AvgPool", "AvgPool3D", "Conv2D", "Conv3D", "DepthToSpace", "DepthwiseConv2dNative"),
    *("FusedBatchNormV3", "MaxPool", "MaxPool3D", "SpaceToDepth"),
}


def copy_op(node: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    if node.op in _CHANNELS_LAST_ON_CPU and node.attr["data_format"].s in _CHANNELS_LAST:
        return _with_channels_last(node, operands)
    if node.op == "Conv2D" and (depthwise := _as_depthwise(node, *operands)) is not None:
        return [depthwise]
    return _create(node.op, operands, with_portable_gradient(node).attr)


def with_portable_gradient(node: Node) -> Node:
    """Returns `node`, or a copy with a gradient of our own if the engines would break its ties differently.

    A window's gradient must go to the first of its largest values. In 3-D, TensorFlow's own CPU kernel gives all of it
    to each value within 1e-5 of the largest. With SAME padding, XLA on a CPU may choose a later one.
    """
    is_padded_2d_pooling = node.op == "MaxPool" and node.attr["padding"].s == b"SAME"
    if node.op != "MaxPool3D" and not is_padded_2d_pooling:
        return node
    node = copy.deepcopy(node)
    node.attr["_gradient_op_type"].s = _FIRST_MAXIMUM.encode()
    return node


def portable_max_pool(node: Node, features: tf.Tensor) -> tf.Tensor:
    """Computes a MaxPool or MaxPool3D node from unpadded 2-D poolings, whose ties every engine breaks alike."""
    rank = len(node.attr["ksize"].list.i)
    channels_first = node.attr["data_format"].s in _CHANNELS_LAST
    positions = slice(2, None) if channels_first else slice(1, -1)
    window = node.attr["ksize"].list.i[positions]
    strides = node.attr["strides"].list.i[positions]

    if channels_first:
        features = tf.transpose(features, [0, *range(2, rank), 1])
    if node.attr["padding"].s == b"SAME":
        features = _padded_as_same(features, window, strides)
    if node.op == "MaxPool3D":
        pooled = _max_pool_by_planes(features, window, strides)
    else:
        pooled = tf.nn.max_pool2d(features, window, strides, "VALID")
    if channels_first:
        return tf.transpose(pooled, [0, rank - 1, *range(1, rank - 1)])
    return pooled


def shape_of(tensor: tf.Tensor) -> list[tf.Tensor | int]:
    """Static sizes where they are known, so that no engine has to compute them."""
    return [
        tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)
    ]


@tf.RegisterGradient(_FIRST_MAXIMUM)
def _gradient_to_first_maximum(pooling: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
    """Gives each window's gradient to the first of its largest values."""
    features = tf.identity(
        pooling.inputs[0]
    )  # In a loop, this brings the tensor into the gradient's own graph.
    (result,) = tf.gradients(portable_max_pool(pooling.node_def, features), features, gradient)
    return result


def _padded_as_same(features: tf.Tensor, window: list[int], strides: list[int]) -> tf.Tensor:
    """Adds the margins that SAME padding implies, filled with a value that is never the largest."""
    margins = []
    for length, size, stride in zip(shape_of(features)[1:-1], window, strides, strict=True):
        overhang = size - 1 - (length - 1) % stride
        total = tf.maximum(overhang, 0) if tf.is_tensor(overhang) else max(overhang, 0)
        margins.append([total // 2, total - total // 2])
    return tf.pad(features, [[0, 0], *margins, [0, 0]], constant_values=features.dtype.min)


def _max_pool_by_planes(volumes: tf.Tensor, window: list[int], strides: list[int]) -> tf.Tensor:
    """Pools within each plane and then across the planes, which keeps the order of a window's values."""
    batch, depth, height, width, channels = shape_of(volumes)
    planes = tf.reshape(volumes, [batch * depth, height, width, channels])
    planes = tf.nn.max_pool2d(planes, window[1:], strides[1:], "VALID")

    _, height, width, _ = shape_of(planes)
    columns = tf.reshape(planes, [batch, depth, height * width, channels])
    columns = tf.nn.max_pool2d(columns, [window[0], 1], [strides[0], 1], "VALID")

    _, depth, _, _ = shape_of(columns)
    return tf.reshape(columns, [batch, depth, height, width, channels])


def _create(
    op: str, operands: list[tf.Tensor], attributes: Mapping[str, Any]
) -> Sequence[tf.Tensor]:
    return tf.compat.v1.get_default_graph().create_op(op, operands, attrs=dict(attributes)).outputs


def _with_channels_last(original: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Neighbouring transposes cancel, so this costs next to nothing."""
    node = Node(op=original.op, attr=original.attr)
    node.attr["data_format"].s = layout = _CHANNELS_LAST[node.attr["data_format"].s]
    order = [0, *range(2, len(layout)), 1]
    for key in {"dilations", "explicit_paddings", "ksize", "strides"} & set(node.attr):
        values = node.attr[key].list.i
        step = len(values) // len(order)
        values[:] = [value for axis in order for value in values[axis * step : (axis + 1) * step]]
    if node.op in _TRANSPOSED_CONVOLUTIONS:
        operands = [tf.gather(operands[0], order), operands[1], tf.transpose(operands[2], order)]
    else:
        operands = [tf.transpose(operands[0], order), *operands[1:]]
    result, *others = copy_op(node, operands)
    return [tf.transpose(result, [0, len(order) - 1, *range(1, len(order) - 1)]), *others]


def _as_depthwise(node: Node, image: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor | None:
    """A convolution with one channel to a group, as in ConvNeXt, is slow on a CPU and has no gradient there."""
    channels = image.shape[-1] if image.shape.rank else None
    strides, dilations = (list(node.attr[key].list.i) for key in ("strides", "dilations"))
    if (
        channels in (None, 1)
        or kernel.shape[2] != 1
        or strides[1] != strides[2]
        or max(dilations, default=1) > 1
    ):
        return None
    kernel = tf.reshape(kernel, [*kernel.shape[:2], channels, -1])
    attributes = {key: value for key, value in node.attr.items() if key != "use_cudnn_on_gpu"}
    return _create("DepthwiseConv2dNative", [image, kernel], attributes)[0]
