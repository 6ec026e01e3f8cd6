"""Times the Qwen row of the GPU table with each choice that only a real card can judge."""

from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_table import ROWS, Flags
from harness import run_bench, spell, write_config

_PACKED = {"row_len": "64:1024"}
_TUNED = {"tune": True, "steps": 24}  # the first eight are spent on trials
LEVERS: list[Flags] = [
    {},
    _TUNED,
    {"cuda_graphs": True},
    _PACKED,
    _PACKED | _TUNED,
    _PACKED | {"cuda_graphs": True, "steps": 24},
    {"recompute": "selective"},
    {"dtype": "fp8"},
]


def main() -> None:
    row = ROWS["qwen-1.5b"]
    print(f"{'tokens/s':>9}{'ratio':>7}{'GiB':>7}{'reserved':>10}")
    speeds = []
    with TemporaryDirectory() as folder:
        place = {"model": write_config(row.model, Path(folder)), "device": "cuda", "nproc": 1}
        for lever in LEVERS:
            result = run_bench(row.shared | place | {"recompute": "none"} | lever)
            speeds.append(result["tokens_per_s"])
            used, reserved = (
                result[f"peak_{kind}_bytes"] / 2**30 for kind in ("memory", "reserved")
            )
            figures = f"{speeds[-1]:9,.0f}{speeds[-1] / speeds[0]:7.2f}{used:7.1f}{reserved:10.1f}"
            print(figures, *spell(lever), flush=True)


if __name__ == "__main__":
    main()
