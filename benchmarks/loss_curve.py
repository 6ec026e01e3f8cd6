"""Trains the trainer and FSDP2 from the same weights on the same tokens, and prints both losses."""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness import run, run_peer, write_config
from step import ROWS


def write_learnable_rows(path: Path, rows: int, length: int) -> None:
    """Each token is the one before plus 1 or 2, so the loss has somewhere to fall."""
    with path.open("w") as file:
        for row in (torch.randint(1, 3, (rows, length)).cumsum(1) % 512).tolist():
            print(json.dumps({"input_ids": row}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", choices=["smollm2", "small", "qwen-gpu"], default="small")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the row's")
    arguments = parser.parse_args()
    config, flags = ROWS[arguments.row]
    flags |= {"device": arguments.device, "nproc": 1} if arguments.device else {}

    torch.manual_seed(0)
    with TemporaryDirectory() as name:
        folder = write_config(config, Path(name))
        with torch.device(flags["device"]):
            AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(folder)
            ).bfloat16().save_pretrained(folder)
        flags = flags | {
            "model": folder,
            "data": folder / "rows.jsonl",
            "steps": arguments.steps,
            "lr": 1e-4,
        }
        write_learnable_rows(
            flags["data"], arguments.steps * flags["global_batch"], flags["seq_len"]
        )
        theirs = run_peer(flags)["losses"]
        as_the_peer = {"no_shuffle": True, "lr_schedule": "constant", "warmup_steps": 0}
        run(
            [sys.executable, "-m", "shardwright", "train"],
            flags | as_the_peer | {"out": folder / "run"},
        )
        lines = (folder / "run/metrics.jsonl").read_text().splitlines()

    print("step   trainer     FSDP2  difference")
    for step, peer in zip(map(json.loads, lines), theirs, strict=True):
        print(f"{step['step']:4}{step['loss']:10.4f}{peer:10.4f}{step['loss'] / peer - 1:12.1e}")


if __name__ == "__main__":
    main()
