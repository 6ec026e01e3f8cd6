"""Follows the ranks' events, and keeps the run's settings file, its samples and its trackers."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.base.remote import without_secrets
from shardwright.data.prompts import Prompts
from shardwright.launch.feed import Event
from shardwright.run.display import Display
from shardwright.run.records.resolved import with_plan
from shardwright.run.records.samples import SAMPLES_NAME, store_samples
from shardwright.run.records.settings_file import SETTINGS_NAME, store_settings
from shardwright.run.records.trackers import CLIENTS, Tracker

if TYPE_CHECKING:
    from shardwright.run.records.event_files import EventFiles


class Recorder:
    """Passes each event on to the display. No failure of a record or of the terminal ends a run.

    Nothing is written before the plan, which the ranks send once they have locked the folder and
    accepted the command. They send it again after a restart.
    """

    def __init__(
        self,
        run: Path,
        resolved: dict[str, Any],
        display: Display,
        trackers: Sequence[str] = ("tensorboard",),
        prompts: Prompts | None = None,
    ) -> None:
        self._run, self._resolved, self._display = run, resolved, display
        self._wanted, self._prompts = trackers, prompts
        self._events: EventFiles | None = None
        self._trackers: dict[str, Tracker] = {}

    def __call__(self, event: Event) -> None:
        if event["event"] == "samples" and self._prompts:
            event = self._with_samples(event, self._prompts)
        with suppress(OSError):
            self._display(event)
        if event["event"] == "plan":
            self._store_settings(event)
            self._open_trackers(event)
        if event["event"] in ("step", "baseline") and self._events:
            with self._while_events_can_be_written():
                self._events.add(event)
        if event["event"] in ("step", "baseline", "samples"):
            for tracker in self._trackers.values():
                tracker.add(event)

    def close(self, succeeded: bool = True) -> None:
        self._close_events()
        while self._trackers:
            self._trackers.popitem()[1].close(succeeded)

    def _close_events(self) -> None:
        events, self._events = self._events, None
        if events:
            with suppress(OSError):
                events.close()

    def _with_samples(self, event: Event, prompts: Prompts) -> Event:
        pairs = zip(prompts.texts, map(prompts.decode, event["answers"]), strict=True)
        samples = [
            {"step": event["step"], "prompt": asked, "answer": said} for asked, said in pairs
        ]
        try:
            store_samples(self._run, samples)
        except OSError as error:
            self._warn(f"{self._run / SAMPLES_NAME} was not written: {error}")
        return event | {"samples": samples}

    def _open_trackers(self, plan: Event) -> None:
        if "tensorboard" in self._wanted:
            self._open_events(plan["steps_done"])
        config = {key: value for key, value in self._resolved.items() if key != "record"}
        config = json.loads(without_secrets(json.dumps(config, default=str)))
        name = config.get("run-name") or self._run.absolute().name
        for kind in (CLIENTS.keys() & self._wanted) - self._trackers.keys():
            self._trackers[kind] = Tracker(
                kind, self._run, name, config, plan["steps_done"], self._warn
            )

    def _store_settings(self, plan: Event) -> None:
        if plan["steps_done"] == plan["total_steps"]:  # no step will be taken with them
            return
        try:
            store_settings(self._run, with_plan(self._resolved, plan), plan["steps_done"] + 1)
        except OSError as error:
            self._warn(f"{self._run / SETTINGS_NAME} was not written: {error}")

    def _open_events(self, steps_done: int) -> None:
        try:  # here, so that the ranks are already at work while it loads
            from shardwright.run.records.event_files import EventFiles
        except Exception as error:  # a protobuf that does not fit raises errors of its own
            self._warn(f"no TensorBoard events ({error}): run `pip install --upgrade tensorboard`")
            return
        self._close_events()
        with self._while_events_can_be_written():
            self._events = EventFiles(self._run, steps_done)

    @contextmanager
    def _while_events_can_be_written(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._events = None
            self._warn(f"no more TensorBoard events ({error}): a resume adds the missing steps")

    def _warn(self, text: str) -> None:
        with suppress(OSError):
            self._display.warn(text)
