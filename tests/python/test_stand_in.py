"""The stand-in GPU itself, and what only it can show of the command: other cards, and counts."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

from training import (
    ADAMW,
    ROOT,
    WIDE,
    assert_same_steps,
    assert_steps_within_bf16,
    command,
    load_model,
    metrics_of,
    packed_batches,
    random_rows,
    reference_run,
    save_model,
    write_rows,
)

BUILD = Path(os.environ.get("STAND_IN_BUILD", ROOT / "build")).resolve()
CHECKS = ROOT / "tests/stand_in/checks"
FAULT_STATUS = 70
EVEN_ROWS = [{"input_ids": [(row + i * i) % 61 for i in range(128)]} for row in range(4)]

pytestmark = pytest.mark.skipif(not (BUILD / "stand-in").exists(), reason="needs `make stand-in`")


def on_stand_in(*words, status=0, **variables):
    result = subprocess.run(
        [ROOT / "scripts/stand-in", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | variables,
    )
    assert result.returncode == status, result.stdout
    return result.stdout


class Run:
    """Two steps of a small model, and what transformers makes of them."""

    def __init__(self, folder, rows):
        self.flags = ADAMW | dict(
            model=save_model(folder / "model", **WIDE),
            data=write_rows(folder / "rows.jsonl", rows),
            out=folder / "run",
            device="cuda",
            seq_len=128,
            global_batch=2,
            steps=2,
            no_shuffle=True,
        )
        batches = packed_batches(rows, 128, 2, 2)
        self.expected = reference_run(load_model(self.flags["model"]), batches, **ADAMW)

    def command(self, nproc=1, **flags):
        return command("train", **self.flags, nproc=nproc, **flags)

    def steps(self):
        return metrics_of(self.flags["out"])


@pytest.fixture
def packed(tmp_path):
    return Run(tmp_path, random_rows(50))


@pytest.fixture
def even(tmp_path):
    return Run(tmp_path, EVEN_ROWS)


@pytest.mark.parametrize("name", ["values", "streams", "ranks"])
def test_its_own_checks(name):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    pytest_ = ["-m", "pytest", "--quiet", "--exitfirst", "-p", "no:cacheprovider"]
    words = [*torchrun * (name == "ranks"), *pytest_, CHECKS / f"test_{name}.py"]
    # They make mistakes on purpose. A failed check would give pytest's status instead.
    assert " passed" in on_stand_in("--keep-going", sys.executable, *words, status=FAULT_STATUS)


def test_a_race_fails_a_command_that_hides_its_childs_death():
    race = """import torch
x = torch.ones(4, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()): x.sum()"""
    script = '"$0" -c "$1"; true'
    printed = on_stand_in("sh", "-c", script, sys.executable, race, status=FAULT_STATUS)
    assert "RACE" in printed


@pytest.mark.parametrize(
    "card", ["A100", *(pytest.param(card, marks=pytest.mark.slow) for card in ("RTX4090", "B200"))]
)
def test_each_card_with_bf16_trains(packed, card):
    on_stand_in("--card", card, *packed.command(nproc=2))
    assert_steps_within_bf16(packed.steps(), packed.expected)


def test_a_t4_trains_in_fp32_and_refuses_bf16_by_name(packed):
    printed = on_stand_in("--card", "T4", *packed.command(dtype="bf16"), status=2)
    assert "stand-in T4" in printed and "--dtype fp32" in printed
    on_stand_in("--card", "T4", *packed.command(nproc=2))
    assert_same_steps(packed.steps(), packed.expected)


@pytest.mark.parametrize(
    ("card", "dtype", "cure"), [("V100", "auto", "CUDAARCHS=70"), ("A100", "fp8", "--dtype bf16")]
)
def test_a_card_that_cannot_do_the_job_is_refused_before_it_starts(packed, card, dtype, cure):
    printed = on_stand_in("--card", card, *packed.command(dtype=dtype), status=2)
    assert f"stand-in {card}" in printed and cure in printed
    assert not (packed.flags["out"] / "metrics.jsonl").exists()


def test_attention_goes_on_when_cudnn_refuses(even):
    printed = on_stand_in("--cudnn-refuses", *even.command())
    assert printed.count("cuDNN refused attention") == 1
    assert_steps_within_bf16(even.steps(), even.expected)


def test_flash_attention_3_is_used_where_it_is_installed(packed, tmp_path):
    assert "flash3 needs its package" in on_stand_in(*packed.command(attention="flash3"), status=2)
    (tmp_path / "flash_attn_3").mkdir()
    (tmp_path / "flash_attn_3/_C.abi3.so").symlink_to(BUILD / "stand-in/libmock_flash3.so")
    on_stand_in(*packed.command(attention="flash3"), PYTHONPATH=str(tmp_path))
    assert_steps_within_bf16(packed.steps(), packed.expected)


def calls_in_a_run(folder, layers=2, **flags):
    model = save_model(folder / "model", "qwen2", **WIDE, num_hidden_layers=layers)
    flags = dict(model=model, device="cuda", seq_len=32, global_batch=4, nproc=1) | flags
    on_stand_in("--no-values", "--count", folder / "counts.json", *command("bench", **flags))
    totals = json.loads((folder / "counts.json").read_text())
    return Counter({name: figures["calls"] for name, figures in totals.items()})


@pytest.mark.parametrize(
    "flags",
    [dict(row_len="4:20", micro_batch=2, dtype="fp8"), dict(offload="optimizer")],
    ids=str,
)
def test_the_host_waits_only_for_a_steps_metrics(tmp_path, flags):
    four, five = (calls_in_a_run(tmp_path, **flags, steps=steps) for steps in (4, 5))
    assert (five - four)["host wait"] == 1


def test_offload_takes_the_state_off_the_card(tmp_path):
    shape = WIDE | dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=4)
    config = transformers.LlamaConfig(**shape)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        parameters = transformers.LlamaForCausalLM(config).num_parameters()

    def peak(offload):
        flags = dict(model=tmp_path, device="cuda", nproc=1, seq_len=8, global_batch=1, steps=2)
        printed = on_stand_in("--no-values", *command("bench", **flags, offload=offload))
        return json.loads(next(x for x in printed.splitlines() if x[:1] == "{"))[
            "peak_memory_bytes"
        ]

    none, moments, everything = map(peak, ("none", "optimizer", "all"))
    ring = 4 * 64 * 2**20
    assert none - moments + ring == pytest.approx(8 * parameters, rel=0.05)
    assert moments - everything > 4 * parameters


def test_a_layers_small_tensors_travel_in_one_message(tmp_path):
    flags = dict(nproc=2, reshard_after_forward="false", micro_batch=1, defer_reduction=True)
    two, three = (calls_in_a_run(tmp_path, layers, **flags, steps=3) for layers in (2, 3))
    # All 12 have under 16 KiB a shard. So a step of two passes gathers once and reduces once.
    steps, ranks = 3, 2
    assert (three - two)["NCCL message"] == steps * ranks * 2


def test_the_kernels_machine_code_moves_whole_packs_and_does_not_spill():
    script = [sys.executable, ROOT / "scripts/check_sass.py", BUILD / "libshardwright.so"]
    result = subprocess.run([*script, "--architecture", "sm_90"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_an_nvcc_of_another_major_version_is_refused(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'\n")
    nvcc.chmod(0o755)
    options = [f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DPython_EXECUTABLE={sys.executable}"]
    result = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path / "build", *options], capture_output=True, text=True
    )
    assert result.returncode != 0
    assert "is CUDA 11.8, but torch" in " ".join(result.stderr.split())
