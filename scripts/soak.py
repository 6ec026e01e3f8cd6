"""Kills a tiny run again and again, and compares its final weights with the unbroken run's.

Ranks are brought back by --max-restarts, and the command by being run again. The unbroken run also
shows that memory stays flat.
"""

import argparse
import json
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp

import psutil

CONFIG = {
    "model_type": "llama",
    "vocab_size": 61,
    "hidden_size": 20,
    "intermediate_size": 35,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
}
MOMENTS = ("start-up", "a step", "a save")
PATIENCE_SECONDS = 600
MOST_GROWTH_BYTES = 1 << 20


class Run:
    def __init__(self, folder: Path, name: str, options: argparse.Namespace) -> None:
        self.out, self.log = folder / name, folder / f"{name}.log"
        flags = {
            "model": folder / "model",
            "data": folder / "rows.jsonl",
            "out": self.out,
            "steps": options.steps,
            "nproc": options.nproc,
            "max-restarts": options.kills,
            "save-every": 10,
            "keep": 1,
            "seq-len": 16,
            "global-batch": 5,
            "device": "cpu",
        }
        self._command = [sys.executable, "-m", "shardwright", "train", "--from-scratch"]
        self._command += [f"--{flag}={value}" for flag, value in flags.items()]
        self._env = os.environ | {"SHARDWRIGHT_CACHE": str(folder), "OMP_NUM_THREADS": "1"}
        self._nproc = options.nproc
        self.start()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(psutil.NoSuchProcess):
            self.launcher.kill()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.launcher = psutil.Popen(self._command, env=self._env, stdout=log, stderr=log)

    def wait_until(self, condition: Callable[[], object], pause: float = 0.02) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the run ended early or hangs: see {self.log}")
            time.sleep(pause)

    def ranks(self) -> list[psutil.Process]:
        """Those of an attempt that has started all of them."""
        self.wait_until(lambda: len(self.launcher.children()) == self._nproc)
        return self.launcher.children()

    def steps(self) -> int:
        with suppress(FileNotFoundError):
            return (self.out / "metrics.jsonl").read_bytes().count(b"\n")
        return 0

    def wait_for_step(self, step: int) -> None:
        """And for a new one in any case: until then the file may be that of the last attempt."""
        before = self.steps()
        self.wait_until(lambda: self.steps() != before)
        self.wait_until(lambda: self.steps() >= step)

    def is_saving(self) -> bool:
        return any((self.out / "checkpoints").glob("incomplete-*"))

    def finish(self) -> None:
        if self.launcher.wait(PATIENCE_SECONDS) != 0:
            sys.exit(f"the run failed: see {self.log}")

    def results(self) -> tuple[bytes, list[tuple[int, float, float]]]:
        lines = map(json.loads, (self.out / "metrics.jsonl").read_text().splitlines())
        steps = [(line["step"], line["loss"], line["grad_norm"]) for line in lines]
        return (self.out / "final/model.safetensors").read_bytes(), steps


def write_inputs(folder: Path, chance: random.Random) -> None:
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(CONFIG))
    rows = ({"input_ids": chance.choices(range(61), k=chance.randint(3, 16))} for _ in range(99))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def check_memory_is_flat(run: Run, steps: int) -> None:
    def measure(step: int) -> list[tuple[int, int]]:
        """The least of several readings, since a save holds memory and files for a moment."""
        run.wait_for_step(step)
        processes, readings = [run.launcher, *run.ranks()], []
        for _ in range(10):
            readings.append([(one.memory_info().rss, one.num_fds()) for one in processes])
            time.sleep(0.01)
        return [tuple(map(min, zip(*own))) for own in zip(*readings)]  # noqa: B905

    # Bounded logs and the allocator's arenas fill up in the first several hundred steps.
    first, last = steps * 3 // 10, steps - 100
    early, late = measure(first), measure(last)
    print(f"memory and open files, from step {first} to {last}:")
    for index, (before, after) in enumerate(zip(early, late, strict=True)):
        growth, name = after[0] - before[0], "a rank" if index else "the command"
        print(
            f"  {name}: {before[0] >> 20} MiB {growth / 1024:+.0f} KiB, {before[1]} to {after[1]}"
        )
        if growth > MOST_GROWTH_BYTES or after[1] > before[1]:
            sys.exit(f"{name} leaks")


def is_gone(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def kill(run: Run, victim: str, chance: random.Random) -> None:
    ranks = run.ranks()
    (run.launcher if victim == "the command" else chance.choice(ranks)).kill()
    deadline = time.monotonic() + 10
    while not all(map(is_gone, ranks)):
        if time.monotonic() > deadline:
            sys.exit(f"a rank is still there 10 s after {victim} was killed: see {run.log}")
        time.sleep(0.02)
    if victim == "the command":
        run.launcher.wait()
        run.start()
    else:
        run.wait_until(lambda: not set(ranks) & set(run.launcher.children()))


def torment(run: Run, options: argparse.Namespace, chance: random.Random) -> Counter[str]:
    kills: Counter[str] = Counter()
    start_up_seconds = 1.0
    for step in sorted(chance.sample(range(1, options.steps - 100), options.kills)):
        moment = chance.choice(MOMENTS)
        victim = "the command" if chance.random() < 0.3 else "a rank"
        run.ranks()
        if moment == "start-up":
            time.sleep(chance.uniform(0, start_up_seconds))
        else:
            started = time.monotonic()
            run.wait_for_step(0)
            start_up_seconds = time.monotonic() - started
            run.wait_until(lambda step=step: run.steps() >= step)
        if moment == "a save":
            run.wait_until(run.is_saving, pause=0.001)
            time.sleep(chance.uniform(0, 0.01))
        kill(run, victim, chance)
        kills[f"{victim} in {moment}"] += 1
    return kills


def soak(folder: Path, options: argparse.Namespace) -> None:
    chance = random.Random(options.seed)
    write_inputs(folder, chance)
    with Run(folder, "unbroken", options) as unbroken:
        check_memory_is_flat(unbroken, options.steps)
        unbroken.finish()
    with Run(folder, "killed", options) as killed:
        kills = torment(killed, options, chance)
        killed.finish()
    print(f"{kills.total()} kills:", *(f"\n  {n} of {kind}" for kind, n in sorted(kills.items())))
    print(f"  {killed.log.read_text().count('never finished')} starts found an unfinished save")
    if killed.results() != unbroken.results():
        sys.exit(f"the killed run differs from the unbroken one: see {folder}")
    print("the final weights, and each step's loss and norm, are bit for bit the unbroken run's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    if options.steps < options.kills + 200 or options.nproc < 2:
        parser.error("give at least 2 ranks, and 200 steps more than kills")
    folder = Path(mkdtemp(prefix="shardwright-soak-"))
    print(f"--seed {options.seed}, in {folder}", flush=True)
    soak(folder, options)
    rmtree(folder)  # a failure leaves it to be looked at


if __name__ == "__main__":
    main()
