"""Counts what one step asks of a GPU, on the stand-in and at full size: no GPU is needed.

Each row of the GPU table runs twice, for different numbers of steps, and the difference is a
step's. These are counts and not times.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_table import ROWS, Flags
from harness import AMPLE_HOST, spell, write_config

STAND_IN = Path(__file__).parents[1] / "scripts" / "stand-in"
# By then a step has learnt the order of units, and is a CUDA graph if it is to be one.
WARM_UP_STEPS = 4
Counts = dict[str, Counter[str]]


def count_run(flags: Flags, folder: Path) -> Counts:
    command = [STAND_IN, "--no-values", "--count", folder / "counts.json"]
    command += [sys.executable, "-m", "shardwright", "bench", *spell(AMPLE_HOST | flags)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stdout + result.stderr)
    totals = json.loads((folder / "counts.json").read_text())
    return {name: Counter(figures) for name, figures in totals.items()}


def count_step(flags: Flags, folder: Path) -> Counts:
    """By the name of each operator, kernel or event."""
    few, more = (count_run(flags | {"steps": WARM_UP_STEPS + extra}, folder) for extra in (0, 1))
    return {name: step for name in more if (step := more[name] - few.get(name, Counter()))}


def line_of(name: str, figures: Counter[str], waits: int | str = "") -> str:
    return (
        f"{name:48}{figures['launches']:9,}{figures['bytes'] / 1e9:11,.1f}"
        f"{figures['host_bytes'] / 1e9:10,.1f}{figures['flop'] / 1e12:9,.1f}{waits:12}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["qwen-1.5b"])
    parser.add_argument("--by-name", action="store_true", help="list each operator and kernel")
    parser.add_argument("--with", dest="flags", type=json.loads, default={}, help="flags, as JSON")
    options = parser.parse_args()
    print(f"{'':48}{'launches':>9}{'device GB':>11}{'host GB':>10}{'TFLOP':>9}{'host waits':>12}")
    for name in options.rows:
        row = ROWS[name]
        with TemporaryDirectory() as folder:
            place = {"model": write_config(row.model, Path(folder)), "device": "cuda", "nproc": 1}
            step = count_step(row.shared | row.ours | place | options.flags, Path(folder))
        waits = step.get("host wait", Counter())["calls"]
        print(line_of(name, sum(step.values(), Counter()), waits), flush=True)
        for part in sorted(step, key=lambda part: -step[part]["bytes"]) if options.by_name else ():
            print(line_of(f"  {part[:36]} x {step[part]['calls']}", step[part]))


if __name__ == "__main__":
    main()
