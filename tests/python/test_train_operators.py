"""Selective recompute, FP8 and the choice of attention, through the command."""

import pytest
import torch

from shardwright._extension import native
from training import (
    ADAMW,
    assert_same_steps,
    assert_steps_within_bf16,
    load_model,
    metrics_of,
    needs_fp8,
    packed_batches,
    random_rows,
    reference_run,
    save_model,
    train,
)

pytestmark = pytest.mark.gpu

ROWS = random_rows(20)
PACKED = dict(seq_len=24, no_shuffle=True, steps=3, global_batch=5)
FP8_WIDTHS = dict(hidden_size=32, intermediate_size=48, head_dim=8)


def reference_steps(model):
    return reference_run(model, packed_batches(ROWS, 24, 5, 3), **ADAMW)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("smollm2", dict(nproc=1, micro_batch=2, attention="measure")),
        ("qwen3", dict(nproc=2, context_parallel=2, sub_modules_to_wrap="Attention,MLP,Head")),
        ("qwen3", dict(nproc=3, context_parallel=3, attention="aten")),
    ],
)
def test_selective_recompute_equals_transformers(job, tmp_path, family, layout):
    job["model"] = save_model(tmp_path / family, family)
    train(**job | PACKED, **ADAMW, **layout, recompute="selective")
    assert_same_steps(metrics_of(job["out"]), reference_steps(load_model(job["model"])))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("smollm2", dict(nproc=1, recompute="selective")),
        ("qwen3", dict(nproc=2, recompute="full", sub_modules_to_wrap="Attention,MLP")),
        ("deepseek_v3", dict(nproc=2, recompute="none", micro_batch=1, defer_reduction=True)),
    ],
)
def test_a_tiled_mlp_equals_transformers(job, tmp_path, family, layout):
    job["model"] = save_model(tmp_path / family, family)
    train(**job | PACKED, **ADAMW, **layout, tiled_mlp=True)
    assert_same_steps(metrics_of(job["out"]), reference_steps(load_model(job["model"])))


@needs_fp8
@pytest.mark.quick
def test_fp8_follows_transformers_and_hardly_depends_on_the_layout(job, tmp_path):
    job |= PACKED | dict(model=save_model(tmp_path / "wide", "llama", **FP8_WIDTHS))
    runs = []
    for index, layout in enumerate(
        [
            dict(dtype="fp8", nproc=1, micro_batch=5, recompute="none"),
            dict(dtype="fp8", nproc=2, micro_batch=1, recompute="selective", reduce="sum"),
            dict(dtype="bf16", nproc=1, micro_batch=5, recompute="none"),
            dict(dtype="fp8", nproc=1, micro_batch=5, recompute="full", tiled_mlp=True),
        ]
    ):
        job["out"] = tmp_path / f"run-{index}"
        train(**job, **ADAMW, **layout)
        runs.append(metrics_of(job["out"]))

    expected = reference_steps(load_model(job["model"]))
    for run in (runs[0], runs.pop()):
        assert_steps_within_bf16(run, expected)

    whole, split, bf16 = (run[0]["loss"] for run in runs)
    assert abs(split - whole) < abs(bf16 - whole)
    assert runs[1][0]["grad_norm"] == pytest.approx(runs[0][0]["grad_norm"], rel=0.01)


def first_gradients(job, out, **flags):
    """Of adapters with dropout, as the first moments that they leave."""
    train(**job | {"out": out, "steps": 1}, **ADAMW, **flags, lora_rank=2, lora_dropout=0.3)
    saved = native.checkpoint.Reader(out / "checkpoints/step-1")
    return torch.cat([saved.read(one.name, "exp_avg").flatten() for one in saved.tensors()])


@needs_fp8
def test_adapters_have_their_gradients_in_fp8_and_under_full_recompute(job, tmp_path):
    job |= PACKED | dict(model=save_model(tmp_path / "wide", "qwen3", **FP8_WIDTHS))
    exact, exact_again, fp8, fp8_again = (
        first_gradients(job, tmp_path / f"{dtype}-{recompute}", dtype=dtype, recompute=recompute)
        for dtype in ("fp32", "fp8")
        for recompute in ("none", "full")
    )
    assert exact_again.dist(exact) < 1e-6 * exact.norm()
    # E5M2's step is a quarter. Recomputing moves a few gradients over one of its boundaries.
    assert fp8_again.dist(fp8) < fp8.dist(exact) < exact.norm() / 4


def test_fp8_refuses_a_width_before_the_run_starts(job):
    printed = train(**job, dtype="fp8", status=2)
    assert "multiples of 16" in printed
    assert "--dtype bf16" in printed
    assert not (job["out"] / "metrics.jsonl").exists()


def test_an_attention_kernel_that_cannot_run_is_refused(job):
    printed = train(**job, attention="flash", status=2)
    assert "--attention flash cannot take Float heads" in printed
