"""Finds the numbers in a text table as people save it, and the header above them."""

import csv
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count

import numpy as np

from gradserve import InvalidArgument
from gradserve.results import Array
from gradserve_server.errors import quote

TIME_NAME = re.compile(
    r"(?i)(elapsed[ _]?)?(t|time(stamp|step)?|date(time)?|index|idx|(sample|step|frame|second|sec)s?|ms|unnamed)"
    r"(?![a-z0-9])"
)
_SEPARATORS = "\t;,| "
_BLANK = _SEPARATORS + "\N{NO-BREAK SPACE}"
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*|,[0-9]+)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_MISSING = re.compile(r"(?i)|[-+]?(nan|inf(inity)?)|n/?a|null|none|[-?.]|#[a-z/0]+[!?]?")
_GARBLED = re.compile(r"\W*\d[\W\d]*|\w+ [-+]?\d+[.,]\d+")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_TRIAL_LINES = 9
_TRIAL_CHARACTERS = 400


@dataclass(frozen=True, slots=True)
class Table:
    numbers: Array
    """(row, column), with NaN for whatever is not a number."""
    names: list[str]
    """One for each column, or none."""
    text_columns: frozenset[int]
    separator: str
    lines: list[str]
    line_numbers: list[int]

    def cell(self, row: int, column: int) -> str:
        cells = _split(self.lines[row], self.separator)
        return cells[column] if column < len(cells) else ""

    def place(self, row: int, column: int) -> str:
        """As an editor counts."""
        name = f" ({quote(self.names[column])})" if self.names and self.names[column] else ""
        return f"Row {self.line_numbers[row]}, column {column + 1}{name}"


def parse(text: str, decimal: str | None, *, lone_channel: bool) -> Table:
    """`lone_channel` says that lines such as `1,5` may be one number each."""
    if "\0" in text:
        raise InvalidArgument("It is not UTF-8 text. Save it as CSV in UTF-8, or as .npy.")
    every_line = text.replace("\N{MINUS SIGN}", "-").split("\n")
    contents = [line.lstrip(_BLANK) for line in every_line]
    lines, line_numbers = list(compress(every_line, contents)), list(compress(count(1), contents))
    # The lower half is clear of any title and header.
    trial = lines[len(lines) // 2 :: max(len(lines) // (2 * _TRIAL_LINES), 1)]
    present = [one for one in _SEPARATORS if any(one in line.strip() for line in trial)] or ["\t"]
    separator = present[0] if len(present) == 1 else max(present, key=lambda one: _fit(trial, one))
    if separator == "," and (
        decimal == "," or (lone_channel and not decimal and _has_lone_decimals(lines, line_numbers))
    ):
        separator = "," if '"' in text else "\t"
    rows = [_split(line, separator) for line in trial]
    pattern = statistics.mode([_pattern(row) for row in rows] or [""])
    if "9" not in pattern:
        example = f" Row {line_numbers[len(lines) // 2]} is {quote(trial[0])}." if lines else ""
        raise InvalidArgument(f"It holds no rows of numbers.{example}")
    start, names = _find_header(lines, separator, pattern)
    lines, line_numbers = lines[start:], line_numbers[start:]
    text_columns = _text_columns(rows, pattern)
    has_commas = any("," in cell and _NUMBER.fullmatch(cell) for row in rows for cell in row)
    numbers = _read_quickly(lines, separator, decimal or ("," if has_commas else "."), len(rows[0]), text_columns)
    is_plain = numbers is not None
    if numbers is None:
        numbers = _read_cell_by_cell(lines, line_numbers, separator, max(len(pattern), len(names)))
    width = max(len(pattern), len(names), int(np.flatnonzero(np.isfinite(numbers).any(axis=0)).max(initial=0)) + 1)
    if width > numbers.shape[1]:
        numbers = np.pad(numbers, [(0, 0), (0, width - numbers.shape[1])], constant_values=np.nan)
    names += [""] * (width - len(names) if names else 0)
    table = Table(numbers[:, :width], names, text_columns, separator, lines, line_numbers)
    if not is_plain:
        _refuse_mixed_marks(table, decimal)
    if not decimal and separator != ";" and (has_commas or not is_plain):
        _refuse_grouped_thousands(table)
    return table


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = " ".join(line.split())
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:  # A cell too long to be a number.
        return [line]


def _pattern(cells: Sequence[str]) -> str:
    """9 for a number, a for text and _ for a missing value, up to the last cell that holds anything."""
    kinds = ("9" if _NUMBER.fullmatch(cell) else "_" if _MISSING.fullmatch(cell) else "a" for cell in cells)
    return "".join(kinds)[: max((column + 1 for column, cell in enumerate(cells) if cell), default=0)]


def _fit(lines: Sequence[str], separator: str) -> int:
    """How much of the text a separator makes numbers of."""
    if separator == " " and re.match(r"[^\t]*[A-Za-z]{2}[^\t]*\t", lines[0][:_TRIAL_CHARACTERS]):
        return 0  # Its spaces are those of a date such as 1 Jan 2024.
    cells = (cell for line in lines for cell in _split(line[:_TRIAL_CHARACTERS], separator))
    return sum(map(len, filter(_NUMBER.fullmatch, cells)))


def _has_lone_decimals(lines: list[str], line_numbers: list[int]) -> bool:
    """Whether lines such as `1,5` are numbers with decimal commas, rather than an index and a value."""
    numeric = [(number, line.strip()) for number, line in zip(line_numbers, lines, strict=True)]
    numeric = [(number, line) for number, line in numeric if _NUMBER.fullmatch(line)]
    if 2 * len(numeric) < len(lines) or any(re.search(r",[0-9]+,|,[-+]", line) for line in lines[len(lines) // 2 :]):
        return False
    values = [float(line.replace(",", ".")) for _, line in numeric]
    if all("," in line for _, line in numeric) and (np.diff(np.trunc(values)) > 0).all():
        if "," in lines[0] and not _NUMBER.fullmatch(lines[0].strip()):  # A header of two names.
            return False
        raise InvalidArgument(
            f"Row {numeric[0][0]}, column 1: {quote(numeric[0][1])} could be one number, or an index and a value. "
            "Say which with `--decimal ,` or `--decimal .`"
        )
    return True


def _find_header(lines: list[str], separator: str, pattern: str) -> tuple[int, list[str]]:
    """Returns the first line of data, and the columns' names.

    A damaged row just above the first sound one counts as data, so that it is reported and not skipped.
    """
    start, headers = None, []
    for number, line in enumerate(lines):
        cells = _split(line.removeprefix("# "), separator)
        kinds = _pattern(cells)
        if line.startswith("# ") or (kinds != pattern and _is_header(cells, kinds, pattern)):
            if len(kinds) >= len(pattern) - 1:  # Else it is a title.
                start = None
                headers.append(cells[: len(kinds)])
        elif kinds == pattern or ("9" in kinds and "a" not in kinds):
            break
        elif separator == " " and cells[0][:1].isalpha() and kinds.count("a") > 1:  # A title that holds a number.
            continue
        elif start is None and (len(kinds) >= len(pattern) or "a" not in kinds):
            start = number
    # Of several lines, such as groups, names and units, the names differ most from each other.
    names = max(reversed(headers), key=lambda cells: (len(cells) == len(pattern), len(set(cells))), default=[])
    if len(names) == len(pattern) - 1 and len(names):  # R names no index column.
        names = ["", *names]
    is_title = len(names) != len(pattern) and (separator == " " or len(names) < len(pattern) or len(pattern) == 1)
    return number if start is None else start, [] if is_title else names


def _is_header(cells: list[str], kinds: str, pattern: str) -> bool:
    if TIME_NAME.match(cells[0]) or (not cells[0] and kinds[1:] == pattern[1:] and is_counting(cells[1 : len(kinds)])):
        return True
    above_numbers = [cell for cell, kind in zip(cells, pattern, strict=False) if kind == "9"]
    is_garbled = bool(above_numbers) and all(map(_GARBLED.fullmatch, above_numbers))
    return "a" in kinds and "9" not in kinds and not is_garbled


def _text_columns(rows: list[list[str]], pattern: str) -> frozenset[int]:
    """Dates on the left, and words anywhere. Garbled numbers are left to be reported."""

    def is_text(column: int) -> bool:
        cells = [row[column] for row in rows if column < len(row)]
        is_garbled = "9" in pattern[:column] and any(map(_GARBLED.fullmatch, cells))
        return not (is_garbled or any(map(_NUMBER.fullmatch, cells)))

    return frozenset(column for column, kind in enumerate(pattern) if kind == "a" and is_text(column))


def is_counting(cells: Sequence[str]) -> bool:
    """Whether they number the columns, as pandas does for want of names."""
    return bool(cells) and any(list(cells) == [str(first + n) for n in range(len(cells))] for first in (0, 1))


def _read_quickly(lines: list[str], separator: str, decimal: str, width: int, text: frozenset[int]) -> Array | None:
    """Four times as fast as `numpy.loadtxt`, and frees the GIL. None unless all rows are as wide and well formed."""
    import pyarrow.csv

    if width > len(lines) or separator == decimal:
        return None
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    types = {str(column): pyarrow.string() if column in text else pyarrow.float64() for column in range(width)}
    try:
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader("\n".join(lines).encode()),
            pyarrow.csv.ReadOptions(use_threads=False, column_names=list(types)),
            pyarrow.csv.ParseOptions(delimiter=separator),
            pyarrow.csv.ConvertOptions(column_types=types, decimal_point=decimal),
        )
    except pyarrow.ArrowInvalid:
        return None
    numbers = np.full((width, table.num_rows), np.nan)
    for column in set(range(width)) - text:
        numbers[column] = table.column(column).to_numpy()
    return numbers.T if table.num_rows == len(lines) else None


def _read_cell_by_cell(lines: list[str], line_numbers: list[int], separator: str, width: int) -> Array:
    numbers = np.full((len(lines), width), np.nan)
    for row, line in enumerate(lines):
        cells = _split(line, separator)
        if extra := next((column for column in range(width, len(cells)) if cells[column]), None):
            raise InvalidArgument(
                f"Row {line_numbers[row]}, column {extra + 1} holds {quote(cells[extra])}, but other rows end at "
                f"column {width}. Check that row's separators."
            )
        values = [float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.nan for cell in cells[:width]]
        numbers[row, : len(values)] = values
    return numbers


def _first_number_with(table: Table, mark: str, unless: re.Pattern[str] | None = None) -> tuple[int, int] | None:
    for row, line in enumerate(table.lines):
        if mark in line and (mark != table.separator or '"' in line):
            for column, cell in enumerate(_split(line, table.separator)):
                is_number = mark in cell and column not in table.text_columns and _NUMBER.fullmatch(cell)
                if is_number and not (unless and unless.fullmatch(cell)):
                    return row, column
    return None


def _refuse_mixed_marks(table: Table, decimal: str | None) -> None:
    found = {mark: place for mark in ".," if (place := _first_number_with(table, mark))}
    first = decimal or min(found, key=found.__getitem__, default=".")
    if other := found.get("." if first == "," else ","):
        raise InvalidArgument(
            f"{table.place(*other)} holds {quote(table.cell(*other))}, but the decimal mark is otherwise {first!r}. "
            "Use one mark, and no thousands separators."
        )


def _refuse_grouped_thousands(table: Table) -> None:
    if (place := _first_number_with(table, ",")) and not _first_number_with(table, ",", unless=_GROUPED):
        raise InvalidArgument(
            f"{table.place(*place)} holds {quote(table.cell(*place))}, whose comma could mark decimals or thousands. "
            "Give `--decimal ,` or save it without thousands separators."
        )
