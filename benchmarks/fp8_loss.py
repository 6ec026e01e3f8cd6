"""Trains a small model from scratch in bf16 and in FP8, and fails if the losses differ by over 1%.

The text is Python's own language reference and the docstrings of its standard library, as this
interpreter ships them (Python Software Foundation, PSF License). A token is a byte.
"""

import argparse
import ast
import json
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from harness import run

TOLERANCE = 0.01
HELD_OUT_SHARE = 40  # one row in this many
STEPS_PER_LINE = 50


class Size(NamedTuple):
    width: int
    layers: int
    seq_len: int
    steps: int
    lr: float


SIZES = {"cpu": Size(64, 3, 64, 300, 4e-3), "cuda": Size(512, 8, 256, 400, 1e-3)}
ROWS_PER_STEP = 12


def python_documentation() -> bytes:
    texts = list(dict.fromkeys(topics.values()))
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted(library.glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                texts.append(ast.get_docstring(node) or "")
    return "\n\n".join(filter(None, texts)).encode(errors="replace")


def write_job(folder: Path, size: Size) -> dict[str, Any]:
    config = {
        "model_type": "llama",
        "vocab_size": 256,
        "hidden_size": size.width,
        "intermediate_size": 3 * size.width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": size.seq_len,
    }
    (folder / "config.json").write_text(json.dumps(config))

    text = python_documentation()
    rows = [
        json.dumps({"input_ids": list(text[start : start + size.seq_len])})
        for start in range(0, len(text) - size.seq_len, size.seq_len)
    ]
    (folder / "held_out.jsonl").write_text("\n".join(rows[::HELD_OUT_SHARE]))
    del rows[::HELD_OUT_SHARE]
    (folder / "train.jsonl").write_text("\n".join(rows))
    print(f"{len(text):,} bytes of text; {size.steps} steps of {ROWS_PER_STEP} x {size.seq_len}")
    return {
        "model": folder,
        "from_scratch": True,
        "data": folder / "train.jsonl",
        "eval_data": folder / "held_out.jsonl",
        "eval_every": size.steps,
        "seq_len": size.seq_len,
        "global_batch": ROWS_PER_STEP,
        "micro_batch": ROWS_PER_STEP,
        "steps": size.steps,
        "lr": size.lr,
        "warmup_steps": size.steps // 10,
        "nproc": 1,
    }


def train(flags: dict[str, Any]) -> dict[str, float]:
    """Returns the mean loss of each stretch of steps, and last the loss on the held-out rows."""
    run([sys.executable, "-m", "shardwright", "train"], flags)
    steps = [json.loads(line) for line in (flags["out"] / "metrics.jsonl").read_text().splitlines()]
    losses = {}
    for start in range(0, len(steps), STEPS_PER_LINE):
        part = steps[start : start + STEPS_PER_LINE]
        losses[f"steps {start + 1}-{start + len(part)}"] = mean(step["loss"] for step in part)
    return losses | {"held out": steps[-1]["eval_loss"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--smoke", action="store_true", help="a few steps of the small model")
    arguments = parser.parse_args()
    size = SIZES["cpu"]._replace(steps=4) if arguments.smoke else SIZES[arguments.device]

    with TemporaryDirectory() as name:
        folder = Path(name)
        flags = write_job(folder, size) | {"device": arguments.device, "seed": arguments.seed}
        bf16, fp8 = (train(flags | {"dtype": d, "out": folder / d}) for d in ("bf16", "fp8"))

    print(f"{'':16}{'bf16':>8}{'FP8':>8}{'difference':>12}")
    for label, loss in bf16.items():
        print(f"{label:16}{loss:8.4f}{fp8[label]:8.4f}{fp8[label] / loss - 1:+12.2%}")
    if not all(abs(fp8[label] / bf16[label] - 1) <= TOLERANCE for label in list(bf16)[-2:]):
        sys.exit(f"FP8's final loss is not within {TOLERANCE:.0%} of bf16's")


if __name__ == "__main__":
    main()
