"""Model shapes, and how to run the trainer and its peer on them."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_LLAMA = {"model_type": "llama", "tie_word_embeddings": True, "max_position_embeddings": 32768}


def _sizes(
    hidden: int, mlp: int, layers: int, heads: int, kv: int, vocabulary: int
) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "vocab_size": vocabulary,
    }


CONFIGS: dict[str, dict[str, Any]] = {
    "smollm2-135m": _LLAMA | _sizes(576, 1536, 30, 9, 3, 49152),
    "small": _LLAMA | _sizes(128, 352, 24, 4, 2, 2048),
    "qwen2.5-1.5b": _LLAMA | _sizes(1536, 8960, 28, 12, 2, 151936) | {"model_type": "qwen2"},
}


def write_config(name: str, folder: Path) -> Path:
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return folder


def run(command: list[str], flags: dict[str, Any]) -> str:
    """Returns the last line of output. CPU ranks get one thread each."""
    for name, value in flags.items():
        command = [
            *command,
            "--" + name.replace("_", "-"),
            *([] if value is True else [str(value)]),
        ]
    threads = {"OMP_NUM_THREADS": "1"} if flags["device"] == "cpu" else {}
    variables = os.environ | threads | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout.splitlines()[-1]


def run_bench(flags: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(run([sys.executable, "-m", "shardwright", "bench"], flags)))


def run_peer(flags: dict[str, Any]) -> dict[str, Any]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(flags["nproc"])]
    script = str(Path(__file__).with_name("peer.py"))
    return dict(
        json.loads(run([*torchrun, script], {k: v for k, v in flags.items() if k != "nproc"}))
    )
