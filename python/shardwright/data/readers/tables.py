"""Reads CSV and its kin. The header is the first line that names columns we can use."""

import _csv
import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from shardwright.data.columns import HOW_TO_NAME_COLUMNS, Columns
from shardwright.data.limits import LINES_ABOVE_HEADER, LONGEST_HEADER, LONGEST_ROW
from shardwright.data.place import Place, Record, quote
from shardwright.data.progress import warn
from shardwright.data.readers.decoding import lines_of, read_chunks, too_long

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, commas are text
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*$', re.IGNORECASE)
_QUOTING = (
    "Put a cell that holds separators, quotes or line breaks in double quotes, and double the "
    "quotes inside it."
)


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    is_padded: bool
    """Spaces stand around the separators, and so are no part of any cell."""
    has_quotes: bool = True


def read_table(
    path: Path, chunks: Iterable[str], columns: Columns, encoding: str | None
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW + 1))
    lines = lines_of(path, chunks)
    if (header := _find_header(path, lines, columns)) is None:
        return
    if header.separator == "\t" and _has_bare_quotes(path, header, encoding):
        warn(f"{path} does not quote its cells, so its quotation marks are read as text.")
        header = replace(header, has_quotes=False)
    for place, cells in _rows(path, lines, header):
        if [cell.strip() for cell in cells[: len(header.names)]] == header.names:
            warn(f"{path} repeats its header, as joined files do. Those lines are left out.")
        elif any(cell.strip() for cell in cells):
            yield place, _record(place, cells, header)


def _find_header(path: Path, lines: Iterator[str], columns: Columns) -> _Header | None:
    """Takes the lines up to and with the header. None if the file is blank."""
    separators = _SEPARATORS
    above: list[tuple[int, str]] = []
    for number, line in enumerate(islice(lines, LINES_ABOVE_HEADER + 1), start=1):
        if len(line) > LONGEST_HEADER:
            raise Place(path, number).error(
                f"a header may have {LONGEST_HEADER:,} characters, and this line has more."
            )
        if hint := _EXCEL_HINT.match(line):
            separators = hint[1].replace('"', ",")
        elif header := _as_header(number, line, separators, columns):
            if above:
                warn(
                    f"{path}: left out {len(above)} line(s) above the header: {quote(above[0][1])}"
                )
            _check_names(Place(path, number), header.names, columns)
            return header
        elif line.strip(_SEPARATORS + ' "\n'):
            above.append((number, line.strip()[:200]))
    if not above and next(lines, None) is None:
        return None
    number, line = above[0] if above else (1, "")
    raise Place(path, number).error(
        f"no header with columns that we know is in {quote(line)} or the {LINES_ABOVE_HEADER} "
        f"lines after it. {HOW_TO_NAME_COLUMNS}"
    )


def _as_header(number: int, line: str, separators: str, columns: Columns) -> _Header | None:
    found = []
    for separator in separators:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "))
        names = [cell.strip() for cell in cells]
        if columns.is_header(names):
            is_padded = len(names) > 1 and line.count(separator + " ") >= len(names) - 1
            used = separator if len(names) > 1 else _NO_SEPARATOR
            while not names[-1]:
                names.pop()
            found.append((len(cells), _Header(number, names, used, is_padded)))
    return max(found, key=lambda entry: entry[0])[1] if found else None


def _check_names(place: Place, names: list[str], columns: Columns) -> None:
    for name in set(filter(columns.is_wanted, names)):
        if names.count(name) > 1:
            raise place.error(f"two columns are named {quote(name)}. Rename one.")


def _rows(path: Path, lines: Iterable[str], header: _Header) -> Iterator[tuple[Place, list[str]]]:
    place = Place(path, header.line + 1)
    size = 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > LONGEST_ROW + 1:
                raise too_long(place, "row")
            yield line

    reader = _reader(measured(), header)
    try:
        for cells in reader:
            yield place, [cell.strip(" ") for cell in cells] if header.is_padded else cells
            place, size = Place(path, header.line + reader.line_num + 1), 0
    except csv.Error as error:
        cause = "a quote is never closed" if _is_unclosed(error) else "text follows a closing quote"
        raise place.error(f"{cause}. {_QUOTING}") from None


def _reader(lines: Iterable[str], header: _Header) -> "_csv.Reader":
    return csv.reader(
        lines,
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if header.has_quotes else csv.QUOTE_NONE,
        skipinitialspace=header.is_padded,
        strict=True,
    )


def _is_unclosed(error: csv.Error) -> bool:
    return "end of data" in str(error)


def _has_bare_quotes(path: Path, header: _Header, encoding: str | None) -> bool:
    """Scripts join cells with tabs and quote nothing. Then each line is a row, and is no CSV."""

    def body() -> Iterator[str]:
        lines = lines_of(path, read_chunks(path, encoding, lambda _: None))
        return islice(lines, header.line, None)

    tabs = len(header.names) - 1
    if any(line.count("\t") != tabs for line in body() if not line.isspace()):
        return False
    try:
        joined = sum(any("\n" in cell for cell in cells) for cells in _reader(body(), header))
    except csv.Error as error:
        return not _is_unclosed(error)
    if joined and tabs:
        warn(
            f"{path} has {joined:,} row(s) in which a quoted cell runs over several lines, though "
            "each line could be a row. If they are, put their cells in quotes."
        )
    return False


def _record(place: Place, cells: list[str], header: _Header) -> dict[str, str]:
    width = len(header.names)
    if any(cell.strip() for cell in cells[width:]) or len(cells) == 1 < width:
        raise place.error(
            f"the row has {len(cells)} cell(s), but the header has {width}: {quote(cells)}. "
            f"Remove the line if it is no row. {_QUOTING}"
        )
    return dict(zip(header.names, cells, strict=False))
