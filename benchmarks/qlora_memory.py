"""The peak GPU memory of QLoRA at full size, with the settings that the plan chooses.

scripts/stand-in --no-values python benchmarks/qlora_memory.py
"""

import argparse
from bisect import bisect_left
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import run_bench, run_plan, spell, write_config

QLORA = {"device": "cuda", "quantize": "nf4", "lora_rank": 16}
_ONE = {"nproc": 1, "global_batch": 1, "seq_len": 2048}
_TWO = {"nproc": 2, "global_batch": 2, "seq_len": 2048}
# As units of their own, the two tables take turns in one gather buffer.
_RESIDENT = {"offload": "optimizer", "sub_modules_to_wrap": "DecoderLayer,Embedding,Head"}
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "8b": ("llama-3.1-8b", _ONE | {"gpu_memory": "8GiB"}),
    "8b-resident": ("llama-3.1-8b", _ONE | {"gpu_memory": "8GiB", "offload": "none"}),
    "70b": ("llama-3.1-70b", _TWO | {"gpu_memory": "24GiB"}),
    "70b-resident": ("llama-3.1-70b", _TWO | {"gpu_memory": "24GiB"} | _RESIDENT),
    # What CUDA sees of an 80 GB H100.
    "longest": ("llama-3.1-8b", _ONE | {"gpu_memory": "79GiB", "seq_len": None}),
}


def longest_row(flags: dict[str, Any]) -> int:
    lengths = range(4096, 2**21, 4096)
    fitting = bisect_left(lengths, True, key=lambda n: not run_plan(flags | {"seq_len": n})["fits"])
    return lengths[fitting - 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    for row in parser.parse_args().rows:
        config, flags = ROWS[row]
        with TemporaryDirectory() as folder:
            flags = QLORA | flags | {"model": write_config(config, Path(folder))}
            flags["seq_len"] = flags["seq_len"] or longest_row(flags)
            result = run_bench(flags | {"steps": 3})
            planned = run_plan(flags)["peak_memory_bytes"]
        print(
            f"{row}: {flags['seq_len']:,} tokens in {result['peak_memory_bytes'] / 2**30:.2f} GiB "
            f"({result['peak_reserved_bytes'] / 2**30:.2f} reserved, {planned / 2**30:.2f} planned)"
            f" of {flags['gpu_memory']}, with {' '.join(spell(result['settings']))}",
            flush=True,
        )


if __name__ == "__main__":
    main()
