"""Makes jobs that want the same cache entry take turns, so that only the first does the work.

flock is quick, and ends with its process. But some cluster file systems have none, or keep it to
one host. So the writer also holds a claim: a file that only one can create, and that it keeps
changing to show that it lives. No two clocks are compared. If two jobs ever do both write, each
renames an equal file into place.
"""

import fcntl
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from shardwright.data.progress import note

_SECONDS_BETWEEN_BEATS = 2.0
_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_UNTIL_DEAD = 60.0


@contextmanager
def sole_writer(entry: Path) -> Iterator[None]:
    entry.parent.mkdir(parents=True, exist_ok=True)
    claim = entry.with_suffix(".claim")
    with entry.with_suffix(".lock").open("a") as lock:
        alone_on_this_host = _flock(lock, entry)
        if not _try_to_claim(claim):
            _wait_for(claim, entry, alone_on_this_host)
        try:
            with _beating(claim):
                yield
        finally:
            claim.unlink(missing_ok=True)


def _flock(lock: IO[str], entry: Path) -> bool:
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note(f"Waiting for another job that is writing {entry}")
            fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


def _try_to_claim(claim: Path) -> bool:
    try:
        with claim.open("x") as file:
            file.write(socket.gethostname() + "\n")
    except FileExistsError:
        return False
    return True


def _wait_for(claim: Path, entry: Path, alone_on_this_host: bool) -> None:
    last_seen, last_change = None, time.monotonic()
    while not _try_to_claim(claim):
        with suppress(FileNotFoundError):
            seen = claim.read_text(errors="replace")
            host = seen.partition("\n")[0]
            silent = seen == last_seen and time.monotonic() - last_change > _SECONDS_UNTIL_DEAD
            if silent or (alone_on_this_host and host == socket.gethostname()):
                claim.unlink()
                continue
            if last_seen is None:
                note(f"Waiting for a job on {host} that is writing {entry}")
            if seen != last_seen:
                last_seen, last_change = seen, time.monotonic()
        time.sleep(_SECONDS_BETWEEN_LOOKS)


@contextmanager
def _beating(claim: Path) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_SECONDS_BETWEEN_BEATS):
            # Closing the file is what shows the change to NFS's other clients.
            with suppress(OSError), claim.open("a") as file:
                file.write(".")

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
