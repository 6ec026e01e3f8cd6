"""Opens a file that may be compressed, whatever its name says."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from io import BufferedReader
from pathlib import Path
from typing import Any

from shardwright.data.limits import ANY_EXPANSION_UP_TO, LARGEST_EXPANSION
from shardwright.data.readers.arrow import import_pyarrow
from shardwright.errors import InputError

_CHUNK_BYTES = 1 << 20


class _KeptOpen:
    """pyarrow closes the file that it is given, and we read ours twice."""

    closed = False

    def __init__(self, file: BufferedReader) -> None:
        self.read = file.read

    def close(self) -> None:
        pass


def _open_zstd(file: BufferedReader) -> Any:
    pyarrow = import_pyarrow(Path(file.name))
    return BufferedReader(pyarrow.CompressedInputStream(_KeptOpen(file), "zstd"))


_OPENERS: dict[bytes, Callable[[BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstd,
}


def decompressed(file: BufferedReader, path: Path) -> Any:
    """The file's content from its start, as a binary stream that can `peek`."""
    opener = _opener_for(file, path)
    return opener(file) if opener else file


def check_archive(file: BufferedReader, path: Path) -> None:
    """Unpacking is far quicker than tokenizing, so damage and bombs are looked for first."""
    if (opener := _opener_for(file, path)) is None:
        return
    size = 0
    try:
        with opener(file) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                size += len(chunk)
                if size > max(ANY_EXPANSION_UP_TO, LARGEST_EXPANSION * file.tell()):
                    raise InputError(
                        f"{path} unpacks to more than {LARGEST_EXPANSION} times its size, which "
                        "real data does not. If you trust it, unpack it first."
                    )
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{path} is damaged or cut short ({error}). Copy or download it again."
        ) from None


def _opener_for(file: BufferedReader, path: Path) -> Callable[[BufferedReader], Any] | None:
    file.seek(0)
    start = file.read(16)
    file.seek(0)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(
            f"{path} is a workbook or a zip archive. Save the sheet as CSV, or unpack the archive."
        )
    return next((opener for magic, opener in _OPENERS.items() if re.match(magic, start)), None)
