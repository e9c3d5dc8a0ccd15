"""Finds the character that separates the cells of a text table."""

import re
from collections.abc import Sequence

import numpy as np

from gradserve import InvalidArgument
from gradserve_server.errors import quote
from gradserve_server.tools.files.reading import cells
from gradserve_server.tools.files.reading.cells import Line

SEPARATORS = "\t;,| "
"""The earlier wins a tie."""
_TAB = "\t"  # Also stands for no separator, in a table of one column.
_PROBED_CHARACTERS = 400
_WORD_IN_FIRST_TAB_CELL = re.compile(r"[^\t]*[A-Za-z]{2}[^\t]*\t")
_COMMA_BETWEEN_NUMBERS = re.compile(r",[0-9]+,|,[-+]")


def find_separator(
    lines: Sequence[Line], probes: Sequence[Line], *, decimal: str | None, single_channel: bool
) -> str:
    """The separator that makes the most numbers of `probes`, which are a few lines of data.

    `csv.Sniffer` cannot do this: it takes decimal commas for separators.
    """
    present = [
        separator
        for separator in SEPARATORS
        if any(separator in line.text.strip() for line in probes)
    ]
    best = max(
        present, key=lambda separator: _count_numeric_characters(probes, separator), default=_TAB
    )
    if best != ",":
        return best
    if decimal == "." or (decimal is None and not single_channel):
        return ","
    if decimal is None and not _is_one_column_with_decimal_commas(lines):
        return ","
    # Decimal commas can stand beside separating commas only inside quotes.
    if any('"' in line.text for line in lines):
        return ","
    return _TAB


def _count_numeric_characters(probes: Sequence[Line], separator: str) -> int:
    """How many characters end up in numbers when the lines are split at `separator`."""
    texts = [line.text[:_PROBED_CHARACTERS] for line in probes]
    if separator == " " and _WORD_IN_FIRST_TAB_CELL.match(texts[0]):
        return 0  # The spaces are those of a date such as 1 Jan 2024.
    count = 0
    for text in texts:
        count += sum(len(cell) for cell in cells.split(text, separator) if cells.is_number(cell))
    return count


def _is_one_column_with_decimal_commas(lines: Sequence[Line]) -> bool:
    """Whether lines such as `1,5` are one number each, rather than an index and a value."""
    numeric = [line for line in lines if cells.is_number(line.text.strip())]
    if len(numeric) < len(lines) / 2:
        return False
    lower_half = lines[len(lines) // 2 :]
    if any(_COMMA_BETWEEN_NUMBERS.search(line.text) for line in lower_half):
        return False
    if not _could_start_with_an_index(numeric):
        return True
    top = lines[0].text.strip()
    if "," in top and not cells.is_number(top):  # A header of two names.
        return False
    first = numeric[0]
    raise InvalidArgument(
        f"Row {first.number}, column 1: {quote(first.text.strip())} could be one number, "
        "or an index and a value. Say which with `--decimal ,` or `--decimal .`"
    )


def _could_start_with_an_index(lines: Sequence[Line]) -> bool:
    """Whether every line has a comma, and what stands before it rises."""
    if not all("," in line.text for line in lines):
        return False
    whole_parts = np.trunc([cells.to_number(line.text.strip()) for line in lines])
    return bool((whole_parts[1:] > whole_parts[:-1]).all())
