"""Turns what callers pass as data into a list of named arrays and encoded images."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradserve.errors import InvalidArgument
from gradserve.results import Array

Sample = ArrayLike | bytes | Mapping[str, ArrayLike | bytes]
Batch = Sample | Iterable[Sample]
Entry = tuple[str, Array | bytes]
"""An input's name (empty for a model's only input) and one or more samples for it."""


def as_array(value: Any) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidArgument(f"The data is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise InvalidArgument(
            f"Got {type(value).__name__} data of dtype {array.dtype}. "
            "Send an array of real numbers, or an image file's bytes."
        )
    return array


def sample_entries(sample: Sample) -> list[Entry]:
    named = sample.items() if isinstance(sample, Mapping) else [("", sample)]
    return [(str(name), _content(value)) for name, value in named]


def batch_entries(batch: Batch) -> tuple[list[Entry], int]:
    """Returns the entries and their sample count. Takes an array, an iterable of samples or a dict of these."""
    entries: list[Entry] = []
    count = 0
    for name, column in batch.items() if isinstance(batch, Mapping) else [("", batch)]:
        if hasattr(column, "__array__") and (array := as_array(column)).ndim:
            entries.append((str(name), array))
            count = len(array)
        elif isinstance(column, Iterable) and not isinstance(column, bytes | bytearray | str | np.ndarray):
            samples: list[Any] = list(column)
            entries += [(inner or str(name), data) for one in samples for inner, data in sample_entries(one)]
            count = len(samples)
        else:
            raise InvalidArgument(
                f"A batch is an array or a list of samples, but got one {type(column).__name__} value."
            )
    return entries, count


def _content(value: Any) -> Array | bytes:
    return bytes(value) if isinstance(value, bytes | bytearray) else as_array(value)
