"""Adds one op to the function being traced, in a form that every device can run and differentiate."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

Node: TypeAlias = NodeDef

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
    return _create(node.op, operands, node.attr)


def shape_of(tensor: tf.Tensor) -> list[tf.Tensor | int]:
    """Static sizes where they are known, so that no engine has to compute them."""
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


def _create(op: str, operands: list[tf.Tensor], attributes: Mapping[str, Any]) -> Sequence[tf.Tensor]:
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
    if channels in (None, 1) or kernel.shape[2] != 1 or strides[1] != strides[2] or max(dilations, default=1) > 1:
        return None
    kernel = tf.reshape(kernel, [*kernel.shape[:2], channels, -1])
    attributes = {key: value for key, value in node.attr.items() if key != "use_cudnn_on_gpu"}
    return _create("DepthwiseConv2dNative", [image, kernel], attributes)[0]
