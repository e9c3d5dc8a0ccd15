"""Makes up a sample that fits a model, and the request that carries it."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradserve import InvalidArgument, wire
from gradserve.results import Array, InputInfo, ModelInfo
from gradserve.v1 import explain_pb2 as pb


def make_sample(model: ModelInfo, sizes: Sequence[int], seed: int) -> dict[str, Array]:
    """Random values for each input, with `sizes` for the axes that the model leaves open."""
    has_open_axis = any(None in model_input.shape for model_input in model.inputs)
    if sizes and not has_open_axis:
        raise InvalidArgument(f"Model {model.name!r} has no open axis. Leave --size out.")
    random = np.random.default_rng(seed)
    sample = {}
    for model_input in model.inputs:
        shape = _fill_open_axes(model_input, sizes)
        values: Array
        if "float" in model_input.dtype:
            values = random.standard_normal(shape)
        else:
            # Integers may be indices into a table, and any table has rows 0 and 1.
            values = random.integers(2, size=shape)
        sample[model_input.name] = np.asarray(values, model_input.dtype)
    return sample


def make_request(model: str, sample: Mapping[str, Array]) -> pb.ExplainRequest:
    """A request to explain the sample with the default options."""
    request = pb.ExplainRequest(model=model)
    for name, array in sample.items():
        entry = request.inputs.add(name=name)
        wire.write_tensor(array, entry.tensor)
    return request


def _fill_open_axes(model_input: InputInfo, sizes: Sequence[int]) -> tuple[int, ...]:
    """The input's shape with no open axis. For (None, None, 3), [224] gives (224, 224, 3)."""
    open_axes = model_input.shape.count(None)
    if open_axes and len(sizes) not in (1, open_axes):
        raise InvalidArgument(
            f"Input {model_input.name!r} takes {model_input.shape}, "
            f"but --size has {len(sizes)} values. "
            "Give one for each open axis, or one for them all, such as --size 224."
        )
    if len(sizes) == 1:
        sizes = [sizes[0]] * open_axes
    remaining = iter(sizes)
    return tuple(next(remaining) if size is None else size for size in model_input.shape)
