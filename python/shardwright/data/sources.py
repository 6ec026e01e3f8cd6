"""Finds the files that paths, folders and globs stand for, and reads their records."""

import glob
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from shardwright.data.jsonl import read_jsonl
from shardwright.data.place import Place
from shardwright.data.progress import note
from shardwright.errors import InputError

Record = tuple[Place, object]
Reader = Callable[[Path, Callable[[int], None]], Iterator[Record]]

# A folder gives the files with these suffixes. A file named outright may have any, and is JSONL.
_READERS: dict[str, Reader] = {".jsonl": read_jsonl, ".ndjson": read_jsonl}


def find_files(sources: Sequence[str], flag: str) -> list[Path]:
    """The sources in the order given, the files of each sorted by path."""
    if not sources:
        raise InputError(f"{flag} names no file. Give a JSONL file, a folder or a glob.")
    return [file for source in sources for file in _expand(source, flag)]


def read_records(files: Sequence[Path], advance: Callable[[int], None]) -> Iterator[Record]:
    """Streams every record, and tells `advance` of the bytes that it gets through."""
    for path in files:
        try:
            yield from _READERS.get(path.suffix.lower(), read_jsonl)(path, advance)
        except OSError as error:
            raise unreadable(path, error) from None


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")


def _expand(source: str, flag: str) -> list[Path]:
    try:
        found = {file for path in _matches(source) for file in _files_at(path, flag)}
    except OSError as error:
        raise unreadable(Path(source), error) from None
    if not found:
        raise InputError(
            f"{flag} {source!r}: no such file or folder, and no file matches it as a glob. "
            f"Check the path (a relative one starts from {Path.cwd()})."
        )
    return sorted(found)


def _matches(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if source and path.exists():
        return [path]
    pattern = str(path) if source else ""
    return [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207


def _files_at(path: Path, flag: str) -> list[Path]:
    if path.is_dir():
        return _files_in_folder(path, flag)
    if not path.is_file():
        raise InputError(
            f"{flag} {path}: not a regular file. Data is read twice, so save a pipe's output to "
            "a file first; mend a broken link."
        )
    return [path]


def _files_in_folder(folder: Path, flag: str) -> list[Path]:
    # Unlike Path.rglob, this leaves out hidden files and follows links to folders.
    names = glob.glob("**/*", root_dir=folder, recursive=True)  # noqa: PTH207
    files = sorted(folder / name for name in names if not (folder / name).is_dir())
    known = [file for file in files if file.suffix.lower() in _READERS]
    suffixes = " or ".join(_READERS)
    if not known:
        raise InputError(
            f"{flag} {folder}: the folder holds no {suffixes} file. "
            "Name the files themselves, or give a glob."
        )
    if others := sorted(set(files) - set(known)):
        note(f"{flag}: left out {len(others)} file(s) that are not {suffixes}, such as {others[0]}")
    return known
