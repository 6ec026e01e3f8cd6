"""Turns a file's bytes into text, a bounded piece at a time."""

import codecs
import io
import json
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from shardwright.data.limits import LONGEST_ROW
from shardwright.data.place import Place
from shardwright.data.progress import Advance
from shardwright.data.readers.compression import check_archive, decompressed
from shardwright.errors import InputError

CHUNK_SIZE = 1 << 16

# Bad bytes pass the decoder as a character that no text holds, so that we can name their line.
_BAD_BYTES = "\udcff"
_MARK_BAD_BYTES = "shardwright.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTES, error.end))


def read_chunks(path: Path, fallback: str | None, advance: Advance) -> Generator[str, None, None]:
    """Every line ends in \\n, whatever it ended in. `fallback` is for a file that is no Unicode."""
    with path.open("rb") as file:
        check_archive(file, path)
        encoding = _encoding_of(file, path, fallback)
        line, done = 1, 0
        with io.TextIOWrapper(decompressed(file, path), encoding, _MARK_BAD_BYTES) as text:
            while chunk := text.read(CHUNK_SIZE):
                _check_is_text(chunk, Place(path, line), encoding)
                line += chunk.count("\n")
                advance(file.tell() - done)
                done = file.tell()
                yield chunk


def lines_of(path: Path, chunks: Iterable[str]) -> Iterator[str]:
    """Each with its \\n. Nothing else ends a line: not U+2028, and no form feed."""
    number = 1
    pieces: list[str] = []
    held = 0
    for chunk in chunks:
        *ends, rest = chunk.split("\n")
        if held + len(ends[0] if ends else rest) > LONGEST_ROW:
            raise too_long(Place(path, number), "line")
        if ends:
            ends[0], pieces, held = "".join([*pieces, ends[0]]), [], 0
        # Files that were joined with `cat` have byte-order marks on later lines too.
        yield from (line.removeprefix("\ufeff") + "\n" for line in ends)
        number += len(ends)
        pieces.append(rest)
        held += len(rest)
    if held:
        yield "".join(pieces) + "\n"


def too_long(place: Place, what: str) -> InputError:
    return place.error(
        f"the {what} is longer than the {LONGEST_ROW:,} characters that we take. Break it up, or "
        "look for a quote or a bracket that is never closed."
    )


def _encoding_of(file: io.BufferedReader, path: Path, fallback: str | None) -> str:
    stream = decompressed(file, path)
    encoding = json.detect_encoding(stream.peek(4)[:4])
    if encoding != "utf-8" or fallback is None:
        return encoding
    try:
        for _ in codecs.iterdecode(iter(lambda: stream.read(CHUNK_SIZE), b""), encoding):
            pass
    except UnicodeDecodeError:
        return fallback
    return encoding


def _check_is_text(chunk: str, start: Place, encoding: str) -> None:
    name = encoding.removesuffix("-sig").upper()
    faults = {
        "\0": "not text: it holds a zero byte. Remove that; if the file is Parquet, name it so.",
        _BAD_BYTES: f"not {name} text. Save the file as UTF-8, or name its encoding: for Excel's "
        "plain CSV in western Europe and America, --data-encoding cp1252.",
    }
    for letter, fault in faults.items():
        if (index := chunk.find(letter)) >= 0:
            raise Place(start.path, start.number + chunk.count("\n", 0, index)).error(fault)
