"""Fits a text table to a model's input: which way time runs, and in what order the axes go."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gradserve import InputInfo, InvalidArgument
from gradserve.results import Array
from gradserve_server.tools.files.reading import cells, tables
from gradserve_server.tools.files.reading.columns import (
    MAX_INDEX_COLUMNS,
    channel_columns,
    check_dates,
    named_columns,
    numeric_columns,
)
from gradserve_server.tools.files.reading.tables import Table


@dataclass(frozen=True, slots=True)
class Series:
    """The values of a table, and the names of its channels if it has any."""

    values: Array
    names: tuple[str, ...]


def long_axes(model_input: InputInfo) -> list[int]:
    """The axes that a table would have to fill, time first: all whose size is not 1."""
    axes = [axis for axis, size in enumerate(model_input.shape) if size != 1]
    return sorted(axes, key=lambda axis: axis not in model_input.position_axes)


def read(path: Path, model_input: InputInfo, columns: Sequence[str], decimal: str | None) -> Series:
    """Reads a table as one sample, in the model's own order of axes."""
    axes = long_axes(model_input)
    if len(axes) > 2:
        raise InvalidArgument(
            f"The model takes {len(axes)} axes, but a table has two. "
            "Give it an image or a .npy file."
        )
    # Either is None where the model takes any number.
    steps = model_input.shape[axes[0]] if axes else 1
    channels = model_input.shape[axes[1]] if len(axes) == 2 else 1

    text = path.read_text(encoding="utf-8-sig", errors="replace")
    table = tables.parse(text, decimal=decimal, single_channel=channels == 1)
    check_dates(table)
    numeric = numeric_columns(table)
    if not columns and _time_runs_across(len(table.numbers), len(numeric), steps, channels):
        series = _read_across(table, numeric, steps, channels)
    else:
        series = _read_down(table, numeric, steps, channels, columns)
    return Series(_to_model_layout(series.values, model_input, axes), series.names)


def _to_model_layout(values: Array, model_input: InputInfo, axes: list[int]) -> Array:
    """Moves (step, channel) values to `axes`.

    For an input of (12, 1, 2000), values of (2000, 12) go to axes 2 and 0.
    """
    shape = [1] * len(model_input.shape)
    for axis, size in zip(axes, values.shape, strict=False):
        shape[axis] = size
    if axes != sorted(axes):
        values = values.T
    if model_input.dtype == "float32":
        with np.errstate(over="ignore"):  # The server names a value too large.
            values = values.astype(np.float32)
    return np.ascontiguousarray(values).reshape(shape)


def _time_runs_across(rows: int, columns: int, steps: int | None, channels: int | None) -> bool:
    """Whether each row is a channel, which is so only where the table cannot be read downwards."""
    # There may be one row or column too many, which then holds numbers for names, or times.
    rows_fit_channels = channels is None or rows - channels in (0, 1)
    if steps is None:
        return channels is not None and rows_fit_channels and columns > channels + MAX_INDEX_COLUMNS
    rows_fit_steps = rows - steps in (0, 1)
    columns_fit_channels = channels is None or 0 <= columns - channels <= MAX_INDEX_COLUMNS
    if rows_fit_steps and columns_fit_channels:
        return False
    return rows_fit_channels and columns - steps in (0, 1)


def _read_down(
    table: Table,
    numeric: list[int],
    steps: int | None,
    channels: int | None,
    columns: Sequence[str],
) -> Series:
    """Reads a table with a row for each step, as (step, channel)."""
    if _first_row_numbers_the_columns(table, numeric, steps):
        table = table.without_first_row()
    if columns:
        chosen = named_columns(table, columns)
        if channels and len(chosen) != channels:
            raise InvalidArgument(
                f"--columns names {len(chosen)} columns, but the model takes {channels} channels."
            )
    else:
        chosen = channel_columns(table, numeric, steps, channels)
    values = table.finite_values(chosen)
    if steps and len(values) != steps:
        raise InvalidArgument(
            f"Rows {table.lines[0].number} to {table.lines[-1].number} hold {len(values)} steps, "
            f"but the model takes {steps}. Cut or resample the series."
        )
    if not table.names:
        return Series(values, ())
    return Series(values, tuple(table.names[column] for column in chosen))


def _read_across(
    table: Table, numeric: list[int], steps: int | None, channels: int | None
) -> Series:
    """Reads a table with a row for each channel, as (step, channel)."""
    rows = range(len(table.numbers))
    values = table.finite_values(numeric)
    if channels and len(rows) > channels:  # The first row must hold times.
        if not (np.diff(values[0]) > 0).all():
            raise InvalidArgument(
                f"It has {len(rows)} rows of {len(numeric)} steps, "
                f"but the model takes {channels} channels, "
                f"and row {table.lines[0].number} is not a time or an index. "
                "Save a batch of series as .npy."
            )
        rows = rows[1:]
        values = values[1:]
    if steps and len(numeric) > steps:  # The first column must number the channels.
        first_column = [table.cell(row, numeric[0]) for row in rows]
        if len(rows) == 1 or not cells.is_counting(first_column):
            raise InvalidArgument(
                f"{table.place(rows[0], numeric[0])} starts {len(numeric)} steps, "
                f"but the model takes {steps}."
            )
        values = values[:, 1:]
    if 0 not in table.text_columns:
        return Series(values.T, ())
    return Series(values.T, tuple(table.cell(row, 0) for row in rows))


def _first_row_numbers_the_columns(table: Table, numeric: list[int], steps: int | None) -> bool:
    """Whether a first row of 0, 1, 2 is pandas's header for want of names, and not a step."""
    if table.names or len(table.numbers) in (1, steps):
        return False
    first_row = table.row(0)
    if not cells.is_counting([first_row[column] for column in numeric[: MAX_INDEX_COLUMNS + 1]]):
        return False
    if not (np.diff(table.numbers[0, numeric]) == 1).all():
        return False
    if steps is not None:
        return True
    if len(numeric) == 1:  # Many series start at 0.
        return False
    values = table.numbers[:, numeric]
    if (np.round(values) == values).all():
        raise InvalidArgument(
            f"{table.place(0, numeric[0])} starts a row that could be "
            "the columns' numbers or the first step. "
            "Put a row of names at the top, in its place or above it."
        )
    return True
