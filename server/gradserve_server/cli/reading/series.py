"""Fits a text table to a model's input: which way time runs, and which columns are channels."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gradserve import InputInfo, InvalidArgument
from gradserve.results import Array
from gradserve_server.cli.reading import tables
from gradserve_server.cli.reading.tables import TIME_NAME, Table
from gradserve_server.errors import quote, suggest

_MAX_INDEX_COLUMNS = 2  # pandas writes its own before a column of times.
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_PICK = "Name the channels with --columns."


def long_axes(wanted: InputInfo) -> list[int]:
    """Those that a table would have to fill, time first."""
    axes = [axis for axis, size in enumerate(wanted.shape) if size != 1]
    return sorted(axes, key=lambda axis: axis not in wanted.position_axes)


def read(path: Path, wanted: InputInfo, columns: Sequence[str], decimal: str | None) -> tuple[Array, tuple[str, ...]]:
    """Returns one sample in the model's own order of axes, and the names of its channels if it has any."""
    if len(axes := long_axes(wanted)) > 2:
        raise InvalidArgument(
            f"The model takes {len(axes)} axes, but a table has two. Give it an image or a .npy file."
        )
    steps, channels = [*(wanted.shape[axis] for axis in axes), 1, 1][:2]
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    table = tables.parse(text, decimal, lone_channel=channels == 1)
    numeric = _numeric_columns(table)
    if not columns and _runs_across(len(table.numbers), len(numeric), steps, channels):
        values, names = _read_across(table, numeric, steps, channels)
    else:
        table = _without_numbered_header(table, numeric, steps)
        chosen = [_find_column(table, name) for name in columns] or _channel_columns(table, numeric, steps, channels)
        if channels and len(chosen) != channels:
            raise InvalidArgument(f"--columns names {len(chosen)} columns, but the model takes {channels} channels.")
        values, names = _checked(table, chosen), [table.names[column] for column in chosen if table.names]
        if steps and len(values) != steps:
            raise InvalidArgument(
                f"Rows {table.line_numbers[0]} to {table.line_numbers[-1]} hold {len(values)} steps, "
                f"but the model takes {steps}. Cut or resample the series."
            )
    sizes = dict(zip(axes, values.shape, strict=False))
    values = values if axes == sorted(axes) else values.T
    with np.errstate(over="ignore"):  # The server names a value too large.
        values = np.asarray(values, np.float32 if wanted.dtype == "float32" else None, order="C")
    return values.reshape([sizes.get(axis, 1) for axis in range(len(wanted.shape))]), tuple(names)


def _numeric_columns(table: Table) -> list[int]:
    """All but those of dates or names, and a margin of empty ones on the left."""
    for column in table.text_columns:
        first, last = table.cell(0, column), table.cell(-1, column)
        if column == 0 and first[:1].isdigit() != last[:1].isdigit():
            row = -1 if first[:1].isdigit() else 0
            raise InvalidArgument(
                f"{table.place(row, 0)} holds {quote(table.cell(row, 0))}, unlike the other rows' times."
            )
        if _ISO_DATE.match(first) and _ISO_DATE.match(last) and last < first:
            raise InvalidArgument(f"{table.place(0, column)} is later than the last row. Put the oldest first.")
    has_numbers = set(np.flatnonzero(np.isfinite(table.numbers).any(axis=0)).tolist())
    named = {column for column, name in enumerate(table.names) if name}
    columns = range(min(has_numbers | named, default=0), table.numbers.shape[1])
    return [column for column in columns if column in has_numbers or column not in table.text_columns]


def _runs_across(rows: int, columns: int, steps: int | None, channels: int | None) -> bool:
    """Whether each row is a channel. Only where the table cannot be read downwards."""
    if steps is None:
        return channels is not None and rows - channels in (0, 1) and columns > channels + _MAX_INDEX_COLUMNS
    fits_down = rows - steps in (0, 1) and (channels is None or 0 <= columns - channels <= _MAX_INDEX_COLUMNS)
    return not fits_down and columns - steps in (0, 1) and (channels is None or rows - channels in (0, 1))


def _read_across(table: Table, numeric: list[int], steps: int | None, channels: int | None) -> tuple[Array, list[str]]:
    rows = range(len(table.numbers))
    values = _checked(table, numeric)
    if channels and len(rows) > channels:
        if not (np.diff(values[0]) > 0).all():
            raise InvalidArgument(
                f"It has {len(rows)} rows of {len(numeric)} steps, but the model takes {channels} channels, and row "
                f"{table.line_numbers[0]} is not a time or an index. Save a batch of series as .npy."
            )
        rows, values = rows[1:], values[1:]
    if steps and len(numeric) > steps:
        if not tables.is_counting([table.cell(row, numeric[0]) for row in rows]) or len(rows) == 1:
            raise InvalidArgument(
                f"{table.place(rows[0], numeric[0])} starts {len(numeric)} steps, but the model takes {steps}."
            )
        values = values[:, 1:]
    return values.T, [table.cell(row, 0) for row in rows if 0 in table.text_columns]


def _without_numbered_header(table: Table, numeric: list[int], steps: int | None) -> Table:
    """A first row of 0, 1, 2 may be the names that pandas gives to columns."""
    cells = [table.cell(0, column) for column in numeric[: _MAX_INDEX_COLUMNS + 1]]
    if table.names or len(table.numbers) in (1, steps) or not tables.is_counting(cells):
        return table
    if not (np.diff(table.numbers[0, numeric]) == 1).all() or (steps is None and len(numeric) == 1):
        return table
    if steps is None and (table.numbers[:, numeric] % 1 == 0).all():
        raise InvalidArgument(
            f"{table.place(0, numeric[0])} starts a row that could be the columns' numbers or the first step. "
            "Put a row of names at the top, in its place or above it."
        )
    rest = slice(1, None)
    return dataclasses.replace(
        table, numbers=table.numbers[rest], lines=table.lines[rest], line_numbers=table.line_numbers[rest]
    )


def _channel_columns(table: Table, numeric: list[int], steps: int | None, channels: int | None) -> list[int]:
    """Drops the leading times and indices that the model has no channel for."""

    def is_named_time(column: int) -> bool:
        return bool(table.names) and (not table.names[column] or bool(TIME_NAME.match(table.names[column])))

    def first_fall(column: int) -> int:
        """0 if it rises all the way. Times that are named so may repeat, as they do when rounded."""
        changes = np.diff(_checked(table, [column])[:, 0], prepend=-np.inf)
        return int((changes < 0 if is_named_time(column) else changes <= 0).argmax())

    if channels is None:
        return numeric[1:] if len(numeric) > 1 and is_named_time(numeric[0]) and not first_fall(numeric[0]) else numeric
    if not 0 <= (extra := len(numeric) - channels) <= _MAX_INDEX_COLUMNS:
        raise InvalidArgument(
            f"It has {len(table.numbers)} rows and {len(numeric)} columns, but the model takes "
            f"{steps or 'any number of'} steps of {channels} channel{'s' * (channels > 1)}. "
            "A table holds one series, and a .npy file may hold a batch." + f" {_PICK}" * (extra > 0)
        )
    for column in numeric[:extra]:
        if row := first_fall(column):
            raise InvalidArgument(
                f"{table.place(row, column)} does not rise, so that column is not a time or an index, and the model "
                f"takes {channels} of the {len(numeric)} columns. {_PICK}"
            )
    first = numeric[extra]
    if is_named_time(first) and not first_fall(first) and table.numbers[-1, first] > table.numbers[0, first]:
        raise InvalidArgument(
            f"{table.place(0, first)} starts a time or an index, which leaves {channels - 1} channels for a model that "
            f"takes {channels}. If it is a channel, name them all with --columns."
        )
    return numeric[extra:]


def _find_column(table: Table, wanted: str) -> int:
    names, width = [name.casefold() for name in table.names], table.numbers.shape[1]
    if names.count(wanted.casefold()) > 1:
        raise InvalidArgument(f"Several columns are named {quote(wanted)}. Give their numbers to --columns.")
    if wanted.casefold() in names:
        return names.index(wanted.casefold())
    if wanted.isdecimal() and 1 <= int(wanted) <= width:
        return int(wanted) - 1
    known = suggest(wanted, table.names) if names else f"They have no names, so count from 1 to {width}."
    raise InvalidArgument(f"It has no column {quote(wanted)}. {known}")


def _checked(table: Table, columns: list[int]) -> Array:
    values = table.numbers[:, columns]
    if (finite := np.isfinite(values)).all():
        return values
    row, place = divmod(int(finite.argmin()), len(columns))
    cell = table.cell(row, columns[place])
    problem = f"holds {quote(cell)}, which is not a finite number" if cell else "is empty"
    raise InvalidArgument(f"{table.place(row, columns[place])} {problem}. Every step needs a value for each channel.")
