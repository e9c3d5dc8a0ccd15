"""Makes up a sample that fits a model, and the request that carries it."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradserve import InvalidArgument, wire
from gradserve.results import Array, InputInfo, ModelInfo
from gradserve.v1 import explain_pb2 as pb


def make_sample(model: ModelInfo, sizes: Sequence[int], seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    if sizes and not any(None in one.shape for one in model.inputs):
        raise InvalidArgument(f"Model {model.name!r} has no open axis. Leave --size out.")
    sample = {}
    for one in model.inputs:
        shape = _filled(one, sizes)
        # Integers may be indices into a table, and any table has rows 0 and 1.
        values = (
            random.standard_normal(shape)
            if "float" in one.dtype
            else random.integers(2, size=shape)
        )
        sample[one.name] = np.asarray(values, one.dtype)
    return sample


def make_request(model: str, sample: Mapping[str, Array]) -> pb.ExplainRequest:
    request = pb.ExplainRequest(model=model)
    for name, array in sample.items():
        wire.write_tensor(array, request.inputs.add(name=name).tensor)
    return request


def _filled(one: InputInfo, sizes: Sequence[int]) -> tuple[int, ...]:
    open_axes = one.shape.count(None)
    if open_axes and len(sizes) not in (1, open_axes):
        raise InvalidArgument(
            f"Input {one.name!r} takes {one.shape}, but --size has {len(sizes)} values. "
            "Give one for each open axis, or one for them all, such as --size 224."
        )
    remaining = iter(list(sizes) * open_axes)
    return tuple(next(remaining) if size is None else size for size in one.shape)
