"""Tensors and options to and from protobuf, for the client and the server alike."""

import math
from collections.abc import Sequence

import numpy as np

from gradserve.errors import InvalidArgument
from gradserve.options import Options, Target
from gradserve.results import Array
from gradserve.samples import as_array
from gradserve.v1 import explain_pb2 as pb

_MAX_RANK = 16
_DTYPES = {
    code: np.dtype(name.removeprefix("DATA_TYPE_").lower()).newbyteorder("<")
    for name, code in pb.DataType.items()
    if code != pb.DATA_TYPE_UNSPECIFIED
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def write_tensor(array: Array, tensor: pb.Tensor) -> None:
    """Fills a message in place, because handing protobuf a finished one copies its bytes again."""
    dtype = array.dtype.newbyteorder("<")
    tensor.dtype = _CODES[dtype]
    tensor.shape.extend(array.shape)
    tensor.data = array.astype(dtype, copy=False).tobytes()


def read_tensor(tensor: pb.Tensor) -> Array:
    """Returns a read-only view of the message's bytes."""
    dtype, shape, data = _DTYPES.get(tensor.dtype), tuple(tensor.shape), tensor.data
    if dtype is None:
        raise InvalidArgument(
            f"A tensor has dtype {tensor.dtype}. Set a DataType, such as DATA_TYPE_FLOAT32."
        )
    if len(shape) > _MAX_RANK:
        raise InvalidArgument(f"A tensor has {len(shape)} axes, but may have at most {_MAX_RANK}.")
    if shape and min(shape) < 0:
        raise InvalidArgument(f"A tensor has shape {shape}, but sizes cannot be negative.")
    if (wanted := math.prod(shape) * dtype.itemsize) != len(data):
        raise InvalidArgument(
            f"A {dtype.name} tensor of shape {shape} takes {wanted} bytes but got {len(data)}."
        )
    try:
        return np.frombuffer(data, dtype).reshape(shape)
    except ValueError:  # No elements, but other axes too long for NumPy.
        raise InvalidArgument(
            f"A tensor of shape {shape} is empty. Send at least one sample."
        ) from None


def write_options(options: Options, message: pb.Options) -> None:
    if isinstance(options.layer, tuple):
        message.layers.extend(options.layer)
    elif options.layer:
        message.layer = str(options.layer)
    message.output = options.output or ""
    message.method = options.method or ""
    message.score = options.score or ""
    message.format = options.format or ""
    message.align = options.align or ""
    message.regions = float(options.regions)
    message.counterfactual = bool(options.counterfactual)
    message.normalize = bool(options.normalize)
    message.resize = bool(options.resize)
    message.tile_channels = bool(options.tile_channels)
    message.preprocessed = bool(options.preprocessed)
    if isinstance(options.target, str):
        message.target_label = options.target
    elif isinstance(options.target, Sequence):
        message.targets.extend(map(_target_message, options.target))
    elif options.target is not None:
        message.target_index = int(options.target)
    if isinstance(options.sample_targets, tuple):
        message.sample_targets.extend(map(_target_message, options.sample_targets))
    if options.contrast is not None:
        message.contrast.CopyFrom(_target_message(options.contrast))
    if options.similar_to is not None:
        write_tensor(as_array(options.similar_to), message.similar_to)
    if options.top_k is not None:
        message.top_k = int(options.top_k)
    if options.mask is not None:
        write_tensor(as_array(options.mask), message.mask)


def read_options(message: pb.Options) -> Options:
    target = message.WhichOneof("target")
    for one, several, both in (("layer", "layers", message.layer), ("a target", "targets", target)):
        if both and getattr(message, several):
            raise InvalidArgument(f"Got both {one} and {several}. Send one of them.")
    return Options(
        layer=message.layer or tuple(message.layers) or None,
        target=getattr(message, target)
        if target
        else tuple(map(_read_target, message.targets)) or None,
        sample_targets=tuple(map(_read_target, message.sample_targets)) or None,
        contrast=_read_target(message.contrast) if message.HasField("contrast") else None,
        similar_to=read_tensor(message.similar_to) if message.HasField("similar_to") else None,
        top_k=message.top_k if message.HasField("top_k") else None,
        output=message.output or None,
        method=message.method or "gradcam",
        score=message.score or "logit",
        counterfactual=message.counterfactual,
        normalize=message.normalize or not message.HasField("normalize"),
        resize=message.resize or not message.HasField("resize"),
        align=message.align or None,
        tile_channels=message.tile_channels,
        preprocessed=message.preprocessed,
        mask=read_tensor(message.mask) if message.HasField("mask") else None,
        regions=message.regions,
        format=message.format or "float32",
    )


def _target_message(target: Target) -> pb.Target:
    return pb.Target(label=target) if isinstance(target, str) else pb.Target(index=int(target))


def _read_target(message: pb.Target) -> Target:
    if not (name := message.WhichOneof("name")):
        raise InvalidArgument("A Target holds neither an index nor a label.")
    return getattr(message, name)
