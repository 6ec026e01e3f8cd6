"""Copies files from s3:// and other fsspec paths into the cache, for ranks to map and to keep."""

import hashlib
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardwright.base.cache import default_cache_dir
from shardwright.errors import InputError


def is_remote(name: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", name) is not None


def without_secrets(text: str) -> str:
    """Drops the login and the query of each URL in a name, or in JSON."""
    return re.sub(r'(://)(?:[^/"\\]*@)?([^?"\\]*)(?:\?[^"\\]*)?', r"\1\2", text)


def fetch(url: str, patterns: tuple[str, ...] = ()) -> Path:
    """A local file, folder or glob that stands for `url`. `patterns` choose among a folder's files.

    A file is fetched again only when it has changed, and one that has gone goes here too.
    """
    import fsspec

    with _naming(url):
        system, path = fsspec.core.url_to_fs(url)
        system.invalidate_cache()
        magic = re.search(r"[*?[]", path) if not url.startswith("http") else None
        if magic:
            root, found = path[: magic.start()].rpartition("/")[0], system.glob(path)
        elif system.isfile(path):
            root, found = path.rpartition("/")[0], [path]
            if (stem := re.sub(r"\.(idx|bin)$", "", path)) != path:  # Megatron's two go together
                found = [f"{stem}.idx", f"{stem}.bin"]
        else:
            root = path = path.rstrip("/")
            globbed = (name for pattern in patterns for name in system.glob(f"{root}/{pattern}"))
            found = list(globbed) if patterns else system.find(path)
        files = {name: name.removeprefix(root).lstrip("/") for name in found if system.isfile(name)}
        if not files:
            raise FileNotFoundError("no file is there")
        folder = default_cache_dir() / "remote" / _digest(url, patterns)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            _mirror(system, files, folder)
    return Path(folder, "files", path.removeprefix(root).lstrip("/"))


def _mirror(system: Any, files: dict[str, str], folder: Path) -> None:
    wanted = {folder / "files" / inner: name for name, inner in files.items()}
    for stale in set(filter(Path.is_file, folder.glob("files/**/*"))) - wanted.keys():
        stale.unlink()
    for local, name in wanted.items():
        if ".." in Path(files[name]).parts:
            raise ValueError(f"{name} would lie outside its folder")
        stamp, version = folder / _digest(name), system.ukey(name)
        if local.exists() and stamp.exists() and stamp.read_text() == version:
            continue
        with system.open(name) as source, (folder / "partial").open("wb") as copy:
            shutil.copyfileobj(source, copy, 1 << 24)
        local.parent.mkdir(parents=True, exist_ok=True)
        (folder / "partial").replace(local)
        stamp.write_text(version)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file system raises its own client's errors
        raise InputError(
            f"cannot fetch {url} ({error}): check the path and your credentials"
        ) from None
