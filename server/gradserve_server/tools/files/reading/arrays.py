"""Reads .npy and .npz files, each of which holds one sample or a batch."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gradserve import InputInfo, InvalidArgument
from gradserve.results import Array
from gradserve.samples import as_array, fits
from gradserve_server.errors import cause, quote

_MAX_LISTED = 8
_UNNAMED = ""  # The array of a .npy file.


def read(path: Path, inputs: Sequence[InputInfo]) -> Iterator[tuple[int | None, dict[str, Array]]]:
    """Yields each sample with its index, which is None unless the file holds a batch."""
    names = [model_input.name for model_input in inputs]
    arrays: dict[str, Array] = {}
    batch_sizes: dict[str, int | None] = {}
    for model_input, array in zip(inputs, load(path, names), strict=True):
        is_batch = _is_batch(array, model_input)
        arrays[model_input.name] = _swap_axes_to_fit(array, model_input, is_batch=is_batch)
        batch_sizes[model_input.name] = len(array) if is_batch else None

    batch_size = _common_batch_size(batch_sizes)
    # Samples are copied, so that one that waits holds no file open.
    if batch_size is None:
        yield None, {name: np.array(array) for name, array in arrays.items()}
        return
    for index in range(batch_size):
        yield index, {name: np.array(array[index]) for name, array in arrays.items()}


def load(path: Path, names: Sequence[str]) -> list[Array]:
    """One array for each name. A lone array serves a lone name, whatever it is called."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            loaded = {_UNNAMED: loaded}
        found = list(loaded)
        keys = found if len(found) == len(names) == 1 else names
        arrays = [loaded[key] for key in keys if key in found]
    except OSError as error:
        raise InvalidArgument(f"Cannot read it: {error.strerror or error}.") from None
    except Exception as error:  # NumPy, zipfile and zlib each have their own ways to fail.
        if "pickle" in str(error) or "Python objects" in str(error):
            raise InvalidArgument(
                "It is not a NumPy array of numbers, and pickled objects are never loaded. "
                "Save it with numpy.save."
            ) from None
        raise InvalidArgument(f"It is damaged or cut short. ({cause(error)})") from None
    if len(arrays) < len(names):
        wanted = ", ".join(map(repr, names))
        raise InvalidArgument(
            f"It holds {_describe_arrays(found)}, but should be a .npz file with {wanted}."
        )
    return [as_array(array) for array in arrays]


def _describe_arrays(names: list[str]) -> str:
    if not names:
        return "nothing"
    if names == [_UNNAMED]:
        return "one array"
    return ", ".join(map(quote, names[:_MAX_LISTED]))


def _is_batch(array: Array, model_input: InputInfo) -> bool:
    """Whether the first axis counts samples, which the model's rank decides."""
    shape = model_input.shape
    if fits(array.shape, shape):
        return False
    if array.ndim == len(shape) + 1:
        return True
    # A batch may leave out a lone channel: (3, 600) for a model of (600, 1).
    bare_shape = tuple(
        size for axis, size in enumerate(shape) if size != 1 or axis in model_input.position_axes
    )
    has_lone_channel = len(bare_shape) == len(shape) - 1
    # With open sizes, (3000, 12) is more likely one sample with the wrong channels than
    # a batch without any.
    has_fixed_sizes = all(bare_shape)
    return has_lone_channel and has_fixed_sizes and fits(array.shape[1:], bare_shape)


def _swap_axes_to_fit(array: Array, model_input: InputInfo, *, is_batch: bool) -> Array:
    """Swaps a sample's two axes if only that fits.

    What fits neither way is left for the server to refuse.
    """
    shape = model_input.shape
    sample_shape = array.shape[1:] if is_batch else array.shape
    if len(shape) == 2 and not fits(sample_shape, shape) and fits(sample_shape[::-1], shape):
        return array.swapaxes(-1, -2)
    return array


def _common_batch_size(batch_sizes: dict[str, int | None]) -> int | None:
    """The number of samples that all inputs have, or None where none of them is a batch."""
    distinct = set(batch_sizes.values())
    if len(distinct) > 1:
        held = []
        for name, size in batch_sizes.items():
            amount = "one sample" if size is None else f"a batch of {size}"
            held.append(f"{name!r} holds {amount}")
        raise InvalidArgument(f"Every input needs as many samples, but {', '.join(held)}.")
    if distinct == {0}:
        raise InvalidArgument("It holds an empty batch.")
    return distinct.pop()
