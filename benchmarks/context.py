"""Activation memory of one long sequence on each rank, at context 1 and at context 4.

It is the peak resident set on that sequence less the peak on one of 8 tokens, on the same mesh.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import run_bench, write_config


def activation_bytes(model: Path, degree: int, length: int) -> int:
    flags = {"model": model, "device": "cpu", "nproc": degree, "context_parallel": degree}
    flags |= {"global_batch": 1, "steps": 2}
    long, short = (run_bench(flags | {"seq_len": tokens}) for tokens in (length, 8))
    return int(long["peak_memory_bytes"] - short["peak_memory_bytes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq-len", type=int, default=4096)
    length = parser.parse_args().seq_len
    with TemporaryDirectory() as folder:
        model = write_config("small", Path(folder))
        alone, split = (activation_bytes(model, degree, length) for degree in (1, 4))
    print(f"{length} tokens: {alone / 2**20:.0f} MiB at context 1, {split / 2**20:.0f} MiB at 4")
    print(f"ratio {split / alone:.3f}")


if __name__ == "__main__":
    main()
