"""What grows with the number of ranks on one rank's host: its set-up, and its time in a step.

One process poses as rank 0 on a fake group that stands for NCCL. The model is so narrow that a
step is almost all host time. Connecting, and waiting for other ranks, are not in these figures.
"""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from harness import run_bench, write_config

COLUMNS = {
    "set-up, ms": ("setup_s", 1e3),
    "step, ms": ("step_s", 1e3),
    "collectives": ("messages", 1),
    "sent, KiB": ("sent_bytes", 2**-10),
    "control messages": ("control_messages", 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 512, 8192])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    meshes = sorted({(ranks, shards) for ranks in options.ranks for shards in (8, ranks)})

    with TemporaryDirectory() as folder:
        flags = {"model": write_config("narrow", Path(folder)), "device": options.device}
        flags |= {"seq_len": 8, "steps": 50, "fake_backend": "nccl", "reshard_after_forward": True}

        def run(ranks: int, shards: int) -> dict[str, Any]:
            mesh = {"fake_ranks": ranks, "global_batch": ranks, "replicas": ranks // shards}
            return run_bench(flags | mesh)

        rounds = [{mesh: run(*mesh) for mesh in meshes} for _ in range(options.repeats)]

    print(f"{'ranks':>6}{'shards':>8}", *(f"{title:>17}" for title in COLUMNS))
    for mesh in meshes:
        figures = (
            median(each[mesh][key] for each in rounds) * unit for key, unit in COLUMNS.values()
        )
        print(f"{mesh[0]:6}{mesh[1]:8}", *(f"{figure:17,.1f}" for figure in figures))


if __name__ == "__main__":
    main()
