"""Runs the native ranks of one job, and learns from them how it ended."""

import json
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shardwright._native import rank_program
from shardwright.errors import InputError, RunError, Stopped
from shardwright.train.launch import Placement, launch

Event = dict[str, Any]

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_BAD_INPUT, _STOPPED = 2, 75


def run_ranks(
    job: dict[str, Any], placement: Placement, listener: Callable[[Event], None] | None = None
) -> dict[str, Event]:
    """Returns the last event of each kind. Raises InputError, RunError or Stopped."""
    with TemporaryDirectory(prefix="shardwright-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(job | placement.for_job()))
        feed = _Feed(folder / "events.jsonl", listener)
        with feed.followed(), _signals_ask_to_stop(folder / "stop", listener):
            deaths = launch([str(rank_program()), name], placement)
    _raise_first_cause(feed.outcomes, deaths)
    return feed.latest


def _raise_first_cause(outcomes: list[Event], deaths: list[str]) -> None:
    """A rank that only lost another is an echo, and never hides the cause."""
    failures = [outcome for outcome in outcomes if outcome["status"] not in (0, _STOPPED)]
    for failure in failures:
        if not failure["is_echo"]:
            raise (InputError if failure["status"] == _BAD_INPUT else RunError)(failure["message"])
    if deaths:
        raise RunError("; ".join(deaths))
    if failures:
        raise RunError(failures[0]["message"])
    if not outcomes:
        raise RunError("the ranks ended without a report; their own messages are above")
    if outcomes[0]["status"] == _STOPPED:
        raise Stopped


@dataclass
class _Feed:
    """The events that the ranks append to a file."""

    path: Path
    listener: Callable[[Event], None] | None
    latest: dict[str, Event] = field(default_factory=dict)
    outcomes: list[Event] = field(default_factory=list)

    @contextmanager
    def followed(self) -> Iterator[None]:
        self.path.touch()
        ended = threading.Event()
        reader = threading.Thread(target=self._follow, args=(ended,), daemon=True)
        reader.start()
        try:
            yield
        finally:
            ended.set()
            reader.join()

    def _follow(self, ended: threading.Event) -> None:
        unfinished, is_last = b"", False
        with self.path.open("rb") as events:
            while not is_last:
                is_last = ended.wait(0.1)
                *lines, unfinished = (unfinished + events.read()).split(b"\n")
                for line in lines:
                    with suppress(json.JSONDecodeError, UnicodeDecodeError):  # empty, or cut short
                        self._take(json.loads(line))

    def _take(self, event: Event) -> None:
        self.latest[event["event"]] = event
        if event["event"] == "outcome":
            self.outcomes.append(event)
        try:
            if self.listener:
                self.listener(event)
        except OSError:  # the terminal has gone, and the run must still end properly
            self.listener = None


@contextmanager
def _signals_ask_to_stop(request: Path, listener: Callable[[Event], None] | None) -> Iterator[None]:
    """The ranks get no signal from us, so nothing limits how long their last save may take."""

    def ask(number: int, _frame: object) -> None:
        if number == signal.SIGINT and request.exists():
            raise RunError("interrupted again, before the save was committed")
        request.touch()

    # A job with nothing to save leaves signals alone. So does one started under nohup, for SIGHUP.
    caught = [
        number
        for number in (_STOP_SIGNALS if listener else ())
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    ]
    before = {number: signal.signal(number, ask) for number in caught}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
