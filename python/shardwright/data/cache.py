"""Where token files are kept, under which name, and who may write one."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from shardwright.data.options import DataOptions
from shardwright.data.progress import note
from shardwright.data.sources import unreadable
from shardwright.data.tokenizer import tokenizer_files

# Raise this with any change that makes the same input give other tokens, labels or counts.
_RULES_VERSION = 1


def default_cache_dir() -> Path:
    if folder := os.environ.get("SHARDWRIGHT_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwright"


def entry_path(
    cache_dir: Path, files: Sequence[Path], options: DataOptions, template: str | None
) -> Path:
    """Named after the content of all that decides the tokens, and after no path or time."""
    key = {
        **asdict(options),
        "model_dir": {path.name: _hash(path) for path in tokenizer_files(options.model_dir)},
        "chat_template": template,
        "sources": [_hash(path) for path in files],
        "versions": [_RULES_VERSION, version("transformers"), version("tokenizers")],
    }
    name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
    return cache_dir.absolute() / "tokens" / f"{name}.safetensors"


@contextmanager
def sole_writer(entry: Path) -> Iterator[None]:
    """Makes jobs that want the same entry take turns, so that only the first does the work."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with entry.with_suffix(".lock").open("a") as lock:
        # Some cluster file systems have no locks. Each job then renames an equal file into place.
        with suppress(OSError):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                note(f"Waiting for another job that is writing {entry}")
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None
