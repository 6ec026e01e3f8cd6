"""Progress and notes on stderr. Nothing here reads its text as markup."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 15.0


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def show_progress(title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each number of bytes done."""
    if not sys.stderr.isatty():
        yield _PlainLines(title, total_bytes).advance
        return
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=total_bytes)
        yield lambda size: bar.advance(task, size)


class _PlainLines:
    def __init__(self, title: str, total_bytes: int) -> None:
        self._title = title
        self._total = max(total_bytes, 1)
        self._done = 0
        self._last_line = time.monotonic()
        note(f"{title} ({total_bytes:,} bytes)")

    def advance(self, size: int) -> None:
        self._done += size
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            note(f"{self._title}: {self._done / self._total:.0%}")
