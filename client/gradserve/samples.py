"""Turns what callers pass as data into a list of named arrays and encoded images."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradserve.errors import InvalidArgument
from gradserve.results import Array, Result, Shape, in_notebook, with_sample

Sample = ArrayLike | bytes | Mapping[str, ArrayLike | bytes]
Batch = Sample | Iterable[Sample]
Entry = tuple[str, Array | bytes]
"""An input's name (empty for a model's only input) and one or more samples for it."""


def as_array(value: Any) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidArgument(f"The data is not a rectangular array: {error}") from None
    except (TypeError, RuntimeError) as error:  # Such as a tensor on a GPU.
        raise InvalidArgument(
            f"NumPy cannot read the {type(value).__name__} data: {error}"
        ) from None
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise InvalidArgument(
            f"Got {type(value).__name__} data of dtype {array.dtype}. "
            "Send an array of real numbers, or an image file's bytes, as `Path.read_bytes` gives them."
        )
    return array


def fits(shape: tuple[int, ...], wanted: Shape) -> bool:
    if shape == wanted:
        return True
    return len(shape) == len(wanted) and all(
        fixed in (None, size) for size, fixed in zip(shape, wanted, strict=True)
    )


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
        elif isinstance(column, Iterable) and not isinstance(
            column, bytes | bytearray | str | np.ndarray
        ):
            samples: list[Any] = list(column)
            entries += [
                (inner or str(name), data) for one in samples for inner, data in sample_entries(one)
            ]
            count = len(samples)
        else:
            raise InvalidArgument(
                f"A batch is an array or a list of samples, but got one {type(column).__name__} value."
            )
    return entries, count


def with_samples(results: list[Result], batch: Batch, entries: list[Entry]) -> list[Result]:
    """`with_sample` for a batch. The samples come from `entries`, since an iterator can be read only once."""
    if not in_notebook():
        return results
    given = (
        {str(name): column for name, column in batch.items()}
        if isinstance(batch, Mapping)
        else {"": batch}
    )
    columns: dict[str, list[Any]] = {}
    for name, content in entries:
        columns.setdefault(name, []).extend(
            content if hasattr(given.get(name), "__array__") else [content]
        )
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False))
    return [
        with_sample(result, row.get("", row)) for result, row in zip(results, rows, strict=True)
    ]


def _content(value: Any) -> Array | bytes:
    return bytes(value) if isinstance(value, bytes | bytearray) else as_array(value)
