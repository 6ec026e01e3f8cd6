"""Reads JSON Lines."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from shardwright.data.place import Place, quote

_BYTE_ORDER_MARK = "\ufeff"


def read_jsonl(path: Path, advance: Callable[[int], None]) -> Iterator[tuple[Place, object]]:
    # Bad bytes are let through the decoder, so that the error can name their line.
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        for number, line in enumerate(file, start=1):
            place = Place(path, number)
            advance(_size_in_bytes(line, place))
            # Files that were joined with `cat` have marks on later lines too.
            if text := line.removeprefix(_BYTE_ORDER_MARK).strip():
                yield place, _parse(text, place)


def _size_in_bytes(line: str, place: Place) -> int:
    try:
        return len(line.encode())
    except UnicodeEncodeError:
        raise place.error("not UTF-8 text. Save the file as uncompressed JSONL in UTF-8.") from None


def _parse(text: str, place: Place) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except (ValueError, RecursionError):
        cause = "a number is too long or the nesting too deep"
    raise place.error(
        f"not valid JSON ({cause}): {quote(text)}. Each line must hold one whole JSON object."
    )
