"""TensorBoard's event files, kept so that they hold the steps of metrics.jsonl once each."""

import itertools
import re
import struct
import time
from collections.abc import Iterable
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from shardwright.records.metrics import METRICS_NAME, MetricsFile, Step, figure_of

_NAME = re.compile(r"events\.out\.tfevents\.(\d{10})\.shardwright")
_HEAD, _TAIL = struct.Struct("<QI"), struct.Struct("<I")  # length and checksum; checksum
_TAGS = {
    "loss": "train/loss",
    "accuracy": "train/accuracy",
    "grad_norm": "train/grad_norm",
    "lr": "train/lr",
    "eval_loss": "eval/loss",
    "eval_accuracy": "eval/accuracy",
    "tokens_per_s": "speed/tokens_per_s",
    "step_s": "speed/step_s",
    "comm_wait_s": "speed/comm_wait_s",
    "peak_memory_bytes": "memory/peak_memory_bytes",
}


class EventFiles:
    def __init__(self, run: Path, steps_done: int) -> None:
        """Drops the steps after `steps_done`, and adds those before it that are missing."""
        folder = run / "tensorboard"
        folder.mkdir(exist_ok=True)
        names = [name for path in sorted(folder.iterdir()) if (name := _NAME.fullmatch(path.name))]
        # A running TensorBoard moves on only to a file whose name sorts later.
        number = max([int(time.time()), *(int(name[1]) + 1 for name in names)])
        self._path = folder / f"events.out.tfevents.{number:010}.shardwright"

        last = 0
        while names and not last:
            last = _cut_after(folder / names.pop()[0], steps_done)
        # It then forgets what it has read from this step on.
        start = Event(step=last + 1, session_log=SessionLog(status=SessionLog.START))
        self._opening = [Event(file_version="brain.Event:2"), start]
        if last < steps_done:
            done = itertools.takewhile(
                lambda step: step["step"] <= steps_done, MetricsFile(run / METRICS_NAME)
            )
            self._append(_event_of(step) for step in done if step["step"] > last)

    def add(self, step: Step) -> None:
        self._append([_event_of(step)])

    def _append(self, events: Iterable[Event]) -> None:
        events, self._opening = itertools.chain(self._opening, events), []
        with self._path.open("ab") as file:
            records = RecordWriter(file)
            for event in events:
                event.wall_time = time.time()
                records.write(event.SerializeToString())


def _event_of(step: Step) -> Event:
    event = Event(step=step["step"])
    for field, tag in _TAGS.items():
        if field in step:
            event.summary.value.add(tag=tag, simple_value=figure_of(step, field))
    return event


def _cut_after(path: Path, last_wanted: int) -> int:
    """Returns the last step that is left. An emptied file stays: TensorBoard would wait for it."""
    last, end, size = 0, 0, path.stat().st_size
    with path.open("r+b") as file:
        while file.tell() + _HEAD.size <= size:
            length = _HEAD.unpack(file.read(_HEAD.size))[0]
            if file.tell() + length + _TAIL.size > size:  # the command was killed as it wrote
                break
            try:
                event = Event.FromString(file.read(length + _TAIL.size)[:length])
            except DecodeError:
                break
            if event.step > last_wanted:
                break
            if event.HasField("summary"):
                last, end = event.step, file.tell()
        if end < size:
            file.truncate(end)
    return last
