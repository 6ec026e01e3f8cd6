"""Finds a table's header and separator: the first line that names columns we can use."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from shardwright.data.columns import Columns
from shardwright.data.limits import LINES_ABOVE_HEADER, LONGEST_HEADER
from shardwright.data.place import Place, quote
from shardwright.data.progress import warn

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, commas are text
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*$', re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*"')
_TITLE_LINES = 3


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    separator: str
    is_padded: bool
    """Spaces stand around the separators, and so are no part of a cell unless quotes hold them."""
    has_quotes: bool = True


def find_header(
    path: Path, lines: Iterator[str], columns: Columns
) -> tuple[Header, Iterator[str]] | None:
    """The header and the lines after it. None if the file is blank."""
    separators = _SEPARATORS
    above: list[tuple[int, str]] = []
    for number in range(1, LINES_ABOVE_HEADER + 2):
        line = next(lines, "\n")
        if len(line) > LONGEST_HEADER:
            raise Place(path, number).error(
                f"a header may have {LONGEST_HEADER:,} characters, and this line has more."
            )
        if hint := _EXCEL_HINT.match(line):
            separators = hint[1].replace('"', ",")
            continue
        header = _as_header(number, line, separators, columns)
        if header and not _may_be_a_row(header, [text for _, text in above], columns):
            below = list(islice(lines, _TITLE_LINES))
            lines = chain(below, lines)
            if not _is_a_title(Place(path, number), header, below, separators, columns):
                _warn_of_titles(path, above)
                _check_names(Place(path, number), header.names, columns)
                return header, lines
        if line.strip(_SEPARATORS + ' "\n'):
            above.append((number, line.strip()))
    if not above and next(lines, None) is None:
        return None
    number, line = above[0] if above else (1, "")
    raise Place(path, number).error(
        f"{quote(line)} names no columns that we know, and no header follows it. "
        + columns.how_to_name
    )


def _warn_of_titles(path: Path, above: list[tuple[int, str]]) -> None:
    if above:
        warn(f"{path}: left out {len(above)} line(s) above the header: {quote(above[0][1])}")


def _is_certain(header: Header, columns: Columns) -> bool:
    """One known word may stand in any row or title by chance."""
    return sum(map(columns.is_wanted, header.names)) > 1


def _may_be_a_row(header: Header, above: list[str], columns: Columns) -> bool:
    """Whether a table whose columns we don't know may have started above it."""
    if _is_certain(header, columns):
        return False
    if len(header.names) == 1:
        return len(above) > _TITLE_LINES
    rows = (next(csv.reader([line], delimiter=header.separator)) for line in above)
    return any(sum(map(bool, cells)) >= sum(map(bool, header.names)) for cells in rows)


def _is_a_title(
    place: Place, header: Header, below: list[str], separators: str, columns: Columns
) -> bool:
    """A lone word, such as "Text", above the real header."""
    if len(header.names) > 1:
        return False
    for line in below:
        other = len(line) <= LONGEST_HEADER and _as_header(0, line, separators, columns)
        if other and len(other.names) > 1:
            if _is_certain(other, columns):
                return True
            raise place.error(
                f"either this line or {quote(line.strip())} could be the header. Remove this one "
                "if it is a title; otherwise put the other in double quotes."
            )
    return False


def _as_header(number: int, line: str, separators: str, columns: Columns) -> Header | None:
    found = []
    for separator in separators:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "))
        names = [cell.strip() for cell in cells]
        if columns.is_header(names):
            spaced = _QUOTED.sub('""', line).count(separator + " ")
            is_padded = len(names) > 1 and spaced >= len(names) - 1
            used = separator if len(names) > 1 else _NO_SEPARATOR
            while not names[-1]:
                names.pop()
            found.append((len(cells), Header(number, names, used, is_padded)))
    return max(found, key=lambda entry: entry[0])[1] if found else None


def _check_names(place: Place, names: list[str], columns: Columns) -> None:
    for name in set(filter(columns.is_wanted, names)):
        if names.count(name) > 1:
            raise place.error(f"two columns are named {quote(name)}. Rename one.")
