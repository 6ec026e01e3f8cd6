"""Checks a pair of Megatron's token files, which the ranks then read where they lie."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwright.data.cache import entry_for, hash_file, hash_of, new_entry, stamp_of
from shardwright.data.lock import sole_writer
from shardwright.data.mix import Part
from shardwright.data.options import DataOptions
from shardwright.data.place import Place, unreadable
from shardwright.data.progress import show_progress
from shardwright.data.token_file import Counts
from shardwright.errors import InputError

_CHUNK_BYTES = 8 << 20


def open_megatron(index: Path, options: DataOptions, cache_dir: Path) -> Part:
    from shardwright._extension import native

    prefix = str(index.absolute().with_suffix(""))
    overlong = options.overlong or "split"
    try:
        dtype, counts = native.describe_megatron(prefix, options.max_length, overlong)
    except OSError as error:
        raise InputError(f"{error}. Check the path and its permissions.") from None
    digest, from_cache = _checked_digest(index, dtype, options.vocab_size, cache_dir)
    entry = {
        "megatron": prefix,
        "vocab_size": options.vocab_size,
        "max_length": options.max_length,
        "overlong": overlong,
    }
    # The counts differ whenever another length or policy gives other rows.
    return Part(entry, hash_of([digest, counts]), Counts(**counts), (), from_cache)


def _checked_digest(index: Path, dtype: str, vocab_size: int, cache_dir: Path) -> tuple[str, bool]:
    """The files may hold terabytes, so they are read once for each time that they change."""
    data = index.with_suffix(".bin")
    stamps = [(str(path.resolve()), stamp_of(path)) for path in (index, data)]
    entry = entry_for(cache_dir, [stamps, vocab_size], ".sha256")
    if digest := _read_digest(entry):
        return digest, True
    with sole_writer(entry):
        if digest := _read_digest(entry):
            return digest, True
        digest = hash_of([hash_file(index), _check_and_hash(data, dtype, vocab_size)])
        with new_entry(entry) as file:
            file.write(digest.encode())
    return digest, False


def _read_digest(entry: Path) -> str | None:
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", digest := entry.read_text()):
            return digest
    return None


def _check_and_hash(data: Path, dtype: str, vocab_size: int) -> str:
    digest = hashlib.sha256()
    done = 0
    try:
        with data.open("rb") as file, show_progress(f"Checking {data}", stamp_of(data)[0]) as step:
            while chunk := file.read(_CHUNK_BYTES):
                ids = np.frombuffer(chunk, dtype)
                _check_ids(ids, vocab_size, data, done)
                digest.update(chunk)
                done += len(ids)
                step(len(chunk))
    except OSError as error:
        raise unreadable(data, error) from None
    return digest.hexdigest()


def _check_ids(ids: NDArray[np.generic], vocab_size: int, data: Path, before: int) -> None:
    is_whole = ids.dtype.kind != "f" or np.array_equal(np.floor(ids), ids)
    if is_whole and ids.min().item() >= 0 and ids.max().item() < vocab_size:
        return
    values = ids.astype(np.float64)
    at = int(np.argmin((values >= 0) & (values < vocab_size) & (np.floor(values) == values)))
    raise Place(data, before + at + 1, "token").error(
        f"it is {ids[at]}, but the model's vocabulary has {vocab_size} tokens (0 to "
        f"{vocab_size - 1}). Tokenize the data with this model's own tokenizer."
    )
