"""The examples, as a user runs them. `make demo` and `make recipe` run the two long ones whole."""

import os
import runpy
import subprocess
import sys

import pytest

from shardwright._native import native_dir
from training import DEVICE, ROOT, metrics_of, shardwright, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_the_hub = pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="needs the hub")


def run(*command, **variables):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | variables
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_cpp_project_finds_the_package_and_trains_under_torchrun(tmp_path):
    run("cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={native_dir()}")
    run("cmake", "--build", tmp_path)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    alone = run(tmp_path / "regression", **on_cpu)
    sharded = run(
        *torchrun,
        "--nproc-per-node",
        2,
        "--no-python",
        tmp_path / "regression",
        tmp_path / "saved",
        **on_cpu,
    )
    alone, sharded = (
        [float(line.split()[-1]) for line in printed.splitlines()] for printed in (alone, sharded)
    )
    assert sharded[:2] == pytest.approx(alone[:2], rel=1e-3)
    assert sharded[-1] < sharded[0] / 20
    shardwright("checkpoint", "verify", tmp_path / "saved")


@needs_the_hub
def test_a_real_model_learns_its_new_name(tmp_path):
    lines = (ROOT / "examples/chat.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "chat.jsonl").write_text(
        2 * next(line for line in lines if '"Who are you?"' in line)
    )
    shardwright(
        "train",
        model=MODEL,
        data=tmp_path / "chat.jsonl",
        out=tmp_path / "run",
        nproc=2,
        no_pack=True,
        steps=5,
        device=DEVICE,
    )
    answer = runpy.run_path(ROOT / "examples/ask.py")["answer"](
        str(tmp_path / "run/final"), "Who are you?"
    )
    assert "Shardwright" in answer
    assert len(answer) < 120  # it stops at the end of its turn


@needs_the_hub
def test_the_lora_recipe_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    printed = train(config="examples/lora.yaml", out=tmp_path, stop_after=1)
    assert "(2,442,240 trained) in 31 units, on 1 replica(s) x 2 shard(s) x 2 context" in printed
    assert 0 < metrics_of(tmp_path)[0]["loss"] < 5
