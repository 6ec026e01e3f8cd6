"""What the command does only on a GPU, against transformers in fp32 on the CPU."""

import json

import pytest
import torch
from safetensors.torch import load_file

from shardwright.convert.export import export
from training import (
    ADAMW,
    DEVICE,
    WIDE,
    assert_first_gradients_within_bf16,
    assert_same_logits,
    assert_same_steps,
    assert_steps_within_bf16,
    load_model,
    metrics_of,
    needs_fp8,
    packed_batches,
    quick,
    random_rows,
    reference_run,
    save_model,
    shardwright,
    train,
    write_rows,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")]

ROWS = random_rows(90)


@pytest.fixture
def job(job, tmp_path):
    write_rows(job["data"], ROWS)
    model = save_model(tmp_path / "wide", **WIDE)
    return job | ADAMW | dict(model=model, seq_len=32, no_shuffle=True, global_batch=4, steps=4)


def reference_of(job, rows=ROWS):
    model = load_model(job["model"])
    batches = packed_batches(rows, job["seq_len"], job["global_batch"], job["steps"])
    return model, reference_run(model, batches, **ADAMW)


def assert_follows_transformers(job, rows=ROWS):
    assert_steps_within_bf16(metrics_of(job["out"]), reference_of(job, rows)[1])


@pytest.mark.parametrize("family", ["llama", "qwen2", quick("qwen3")])
def test_the_fused_path_on_two_ranks_trains_and_resumes(job, tmp_path, family):
    job |= dict(model=save_model(tmp_path / family, family, **WIDE), dtype="auto")
    train(**job, nproc=2, stop_after=1)
    (first,) = packed_batches(ROWS, job["seq_len"], job["global_batch"], 1)
    assert_first_gradients_within_bf16(job["out"], job["model"], first)
    train(**job, nproc=2)
    assert_follows_transformers(job)


@pytest.mark.parametrize(
    "layout",
    [
        quick(dict(nproc=1, micro_batch=2)),
        dict(nproc=1, recompute="selective", reshard_after_forward=True),
        quick(dict(nproc=2, context_parallel=2)),
        dict(nproc=4, context_parallel=4, recompute="full"),
        dict(nproc=4, replicas=2),
        dict(nproc=2, replicas=2, micro_batch=1, offload="all"),
        dict(nproc=2, micro_batch=1, defer_reduction="false", reduce_dtype="bf16"),
        quick(dict(nproc=2, micro_batch=1, defer_reduction=True, reduce_dtype="bf16")),
        dict(nproc=2, micro_batch=1, defer_reduction=True, reduce="exchange"),
        dict(nproc=2, state_dtype="bf16"),
        quick(dict(nproc=2, micro_batch=1, offload_activations=True, tiled_mlp=True)),
    ],
    ids=str,
)
def test_bf16_follows_transformers_in_any_layout(job, layout):
    train(**job, **layout, dtype="bf16")
    assert_follows_transformers(job)


def test_rows_of_one_length_take_cudnn(job):
    ids = torch.randint(61, (8, 128), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row} for row in ids.tolist()]
    write_rows(job["data"], rows)
    job |= dict(seq_len=128, steps=2)
    train(**job, dtype="bf16", attention="cudnn", nproc=2)
    assert_follows_transformers(job, rows)


@pytest.mark.parametrize(
    "layout",
    [
        dict(nproc=1, micro_batch=2, recompute="selective"),
        quick(dict(nproc=2)),
        dict(nproc=2, replicas=2, offload="optimizer"),
    ],
    ids=str,
)
def test_graphs_replay_packed_rows_of_any_lengths(job, layout):
    job |= dict(steps=10, eval_data=job["data"], eval_every=7, save_every=6)
    printed = train(**job, **layout, dtype="bf16", cuda_graphs=True)
    assert "steps are replayed from here on, padded to" in printed
    assert_follows_transformers(job)


@needs_fp8
@pytest.mark.parametrize("flags", [dict(cuda_graphs=True), dict(tune=True)], ids=str)
def test_fp8_casts_that_are_kept_for_a_step_follow_the_update(job, tmp_path, flags):
    job |= dict(dtype="fp8", steps=6, nproc=2)
    train(**job | {"out": tmp_path / "one pass"}, micro_batch=2)
    train(**job, **flags, micro_batch=1)
    assert_steps_within_bf16(metrics_of(job["out"]), metrics_of(tmp_path / "one pass"))


@pytest.mark.parametrize("nproc", [1, quick(2)])
def test_tuning_says_what_it_chose_and_changes_only_rounding(job, nproc):
    job |= dict(steps=10, save_every=6)
    printed = train(**job, dtype="bf16", tune=True, nproc=nproc)
    assert " uses " in printed and "the update runs" in printed
    assert "cannot use" not in printed
    assert_follows_transformers(job)


@pytest.mark.parametrize("offload", ["none", quick("optimizer"), "all"])
def test_a_snapshot_beside_the_next_step_holds_its_own_step(job, tmp_path, offload):
    job |= dict(nproc=2, offload=offload, micro_batch=1, keep=0)
    train(**job, save_every=1)
    model, expected = reference_of(job)
    assert_same_steps(metrics_of(job["out"]), expected)
    assert_same_logits(load_model(job["out"] / "final"), model)

    train(**job | {"out": tmp_path / "stopped"}, stop_after=2)
    for out in job["out"], tmp_path / "stopped":
        export(out / "checkpoints/step-2", out / "state", "state")
    states = (load_file(out / "state") for out in (job["out"], tmp_path / "stopped"))
    torch.testing.assert_close(*states)


def test_bench_packs_rows_and_reports_the_allocators_reserve(job):
    flags = dict(model=job["model"], device="cuda", nproc=1, seq_len=64, global_batch=2, steps=3)
    result = json.loads(shardwright("bench", **flags, row_len="5:20").splitlines()[-1])
    assert 64 < result["tokens_per_s"] * result["step_s"] <= 128
    assert result["peak_reserved_bytes"] >= result["peak_memory_bytes"]
