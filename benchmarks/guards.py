"""What the guards against hangs and divergence cost, as a share of a step.

    cmake --build BUILD --target guard_benchmark
    python benchmarks/guards.py BUILD/benchmarks/guard_benchmark

The share is far below the noise between two runs. So each guard is timed alone on real ranks, and
multiplied by how often the trace of a real step has it. None is taken to overlap with compute.
"""

import argparse
import contextlib
import json
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import CONFIGS, run, run_bench, write_config

_MOST_PARAMETERS_IN_A_LAYER = 16


def _counts_per_step(trace: Path) -> dict[str, float]:
    events = json.loads(trace.read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X" and event["pid"] == 0]
    kinds = Counter(event["cat"] for event in slices)
    outermost = min((event for event in slices if event["cat"] == "backward"), key=_start)
    backwards = sum(e["name"] == outermost["name"] for e in slices) / kinds["step"]
    return {
        "record": (kinds["forward"] + kinds["transfer"]) / kinds["step"],
        "wait": kinds["transfer"] / kinds["step"],
        "end of backward": backwards,
        "end of step": 1,
        "compare the waits": 1,
    }


def _start(event: dict[str, Any]) -> int:
    return int(event["ts"])


def _seconds_of_guards(program: Path, model: str, nproc: int, device: str) -> dict[str, float]:
    parameters = _MOST_PARAMETERS_IN_A_LAYER * CONFIGS[model]["num_hidden_layers"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(nproc)]
    command = [*torchrun, str(program), str(parameters)]
    return dict(json.loads(run(command, {"device": device})))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("program", type=Path, help="the built guard_benchmark")
    parser.add_argument("--model", choices=CONFIGS, default="small")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20)
    given = parser.parse_args()

    seconds = _seconds_of_guards(given.program.resolve(), given.model, given.nproc, given.device)
    with TemporaryDirectory() as name, contextlib.chdir(name):
        model = Path(name, "model")
        model.mkdir()
        flags = {key: getattr(given, key) for key in ("nproc", "device", "seq_len", "steps")}
        flags |= {"model": write_config(given.model, model), "global_batch": given.nproc}
        step_s = run_bench(flags | {"profile": True})["step_s"]
        counts = _counts_per_step(Path("bench-trace.json"))

    print(f"{'guard':<20}{'a step':>8}{'each, us':>10}{'share':>9}")
    for guard, count in counts.items():
        share = count * seconds[guard] / step_s
        print(f"{guard:<20}{count:8.0f}{seconds[guard] * 1e6:10.2f}{share:9.3%}")
    total = sum(count * seconds[guard] for guard, count in counts.items())
    print(
        f"all guards: {total * 1e3:.2f} ms of a step of {step_s * 1e3:.1f} ms, {total / step_s:.2%}"
    )


if __name__ == "__main__":
    main()
