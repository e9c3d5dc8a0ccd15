"""Reads .npy and .npz files, each of which holds one sample or a batch."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gradserve import InputInfo, InvalidArgument
from gradserve.results import Array
from gradserve.samples import as_array, fits
from gradserve_server.errors import cause, quote

_MAX_LISTED = 8


def read(path: Path, inputs: Sequence[InputInfo]) -> Iterator[tuple[int | None, dict[str, Array]]]:
    """Yields each sample with its index, which is None unless the file holds a batch."""
    names = [one.name for one in inputs]
    arrays = {one.name: _arranged(array, one) for one, array in zip(inputs, load(path, names), strict=True)}
    counts = {name: len(array) if is_batch else None for name, (array, is_batch) in arrays.items()}
    if len(set(counts.values())) > 1:
        held = ", ".join(
            f"{name!r} holds {'one sample' if n is None else f'a batch of {n}'}" for name, n in counts.items()
        )
        raise InvalidArgument(f"Every input needs as many samples, but {held}.")
    if (count := counts[names[0]]) == 0:
        raise InvalidArgument("It holds an empty batch.")
    for index in [None] if count is None else range(count):
        # Copied, so that a waiting sample holds no file open.
        yield index, {name: np.array(array if index is None else array[index]) for name, (array, _) in arrays.items()}


def load(path: Path, names: Sequence[str]) -> list[Array]:
    """One array for each name. A lone array serves a lone name, whatever it is called."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            loaded = {"": loaded}
        found = list(loaded)
        keys = found if len(found) == len(names) == 1 else names
        arrays = [loaded[key] for key in keys] if set(keys) <= set(found) else None
    except OSError as error:
        raise InvalidArgument(f"Cannot read it: {error.strerror or error}.") from None
    except Exception as error:  # NumPy, zipfile and zlib each have their own ways to fail.
        if "pickle" in str(error) or "Python objects" in str(error):
            raise InvalidArgument(
                "It is not a NumPy array of numbers, and pickled objects are never loaded. Save it with numpy.save."
            ) from None
        raise InvalidArgument(f"It is damaged or cut short. ({cause(error)})") from None
    if arrays is None:
        held = "one array" if found == [""] else ", ".join(map(quote, found[:_MAX_LISTED])) or "nothing"
        raise InvalidArgument(f"It holds {held}, but should be a .npz file with {', '.join(map(repr, names))}.")
    return [as_array(array) for array in arrays]


def _arranged(array: Array, wanted: InputInfo) -> tuple[Array, bool]:
    """Says whether it is a batch, which the model's rank decides. What fits no way is left for the server to refuse."""
    shape, rank = wanted.shape, len(wanted.shape)
    if fits(array.shape, shape):
        return array, False
    bare = tuple(size for axis, size in enumerate(shape) if size != 1 or axis in wanted.position_axes)
    # With open sizes, (3000, 12) is more likely one sample with the wrong channels than a batch without any.
    lacks_channel = len(bare) == rank - 1 and all(bare) and fits(array.shape[1:], bare)
    is_batch = lacks_channel or array.ndim == rank + 1
    sample = array.shape[is_batch:]
    if rank == 2 and not fits(sample, shape) and fits(sample[::-1], shape):
        array = array.swapaxes(-1, -2)
    return array, is_batch
