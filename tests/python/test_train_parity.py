"""The command against transformers and torch.optim.AdamW in one process."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from training import (
    ADAMW,
    FAMILIES,
    assert_first_gradients_within_bf16,
    assert_same_logits,
    assert_same_steps,
    assert_steps_within_bf16,
    batches_of,
    load_model,
    metrics_of,
    packed_batches,
    quick,
    random_rows,
    reference_run,
    save_model,
    slow,
    summed_loss,
    train,
    write_rows,
)

pytestmark = pytest.mark.gpu

IN_ORDER = dict(no_pack=True, no_shuffle=True)
ROWS = random_rows(20)


@pytest.mark.parametrize("nproc", [1, quick(2), 3, slow(4)])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_on_each_number_of_ranks(job, tmp_path, family, nproc):
    job["model"] = save_model(
        tmp_path / family, family, max_shard_size="1GB" if nproc % 2 else "9KB"
    )
    settings = ADAMW | {"lr_schedule": ["cosine", "linear", "constant"][nproc % 3]}
    train(**job, **settings, **IN_ORDER, nproc=nproc, steps=5, global_batch=7, micro_batch=2)

    reference = load_model(job["model"])
    expected = reference_run(reference, batches_of(ROWS, 7, 5), **settings)
    assert_same_steps(metrics_of(job["out"]), expected)
    assert_same_logits(load_model(job["out"] / "final"), reference)


@pytest.mark.parametrize(
    "layout",
    [
        dict(nproc=1, recompute="full", micro_batch=1),
        quick(dict(nproc=2, replicas=2, micro_batch=1)),
        quick(dict(nproc=2, context_parallel=2)),
        dict(nproc=3, context_parallel=3, recompute="full"),
        dict(nproc=3, replicas=3),
        dict(nproc=3, reduce="sum", reshard_after_forward="false", micro_batch=1),
        quick(dict(nproc=2, defer_reduction=True, micro_batch=1)),
        dict(nproc=2, sub_modules_to_wrap="Attention,MLP,Embedding,Head", recompute="full"),
        dict(nproc=4, replicas=2, micro_batch=1),
        dict(nproc=4, replicas=4),
        dict(nproc=4, context_parallel=2, micro_batch=1),
        dict(nproc=4, context_parallel=4),
        dict(nproc=4, replicas=2, context_parallel=2),
        dict(nproc=8, replicas=2, context_parallel=2),
    ],
    ids=lambda layout: "-".join(f"{name}_{value}" for name, value in layout.items()),
)
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "unpacked"])
def test_no_layout_changes_the_result(job, tmp_path, layout, packed):
    held_out = random_rows(3, seed=1)
    job |= dict(
        model=save_model(tmp_path / "other", "mistral" if packed else "qwen2"),
        eval_data=write_rows(tmp_path / "eval.jsonl", held_out),
        seq_len=24,
        no_pack=None if packed else True,
    )
    train(**job, **ADAMW, **layout, no_shuffle=True, steps=4, global_batch=5)

    reference = load_model(job["model"])
    batches = packed_batches(ROWS, 24, 5, 4) if packed else batches_of(ROWS, 5, 4)
    steps = metrics_of(job["out"])
    assert_same_steps(steps, reference_run(reference, batches, **ADAMW))
    loss, correct, targets = summed_loss(reference, held_out)
    assert steps[-1]["eval_loss"] == pytest.approx(loss.item() / targets, rel=1e-4)
    assert steps[-1]["eval_accuracy"] == correct / targets


@pytest.mark.parametrize("context_parallel", [1, 2])
def test_ranks_and_steps_without_targets(job, context_parallel):
    rows = random_rows(6)
    for row in rows[1:4]:
        row["labels"] = [-100] * len(row["labels"])
    write_rows(job["data"], rows)
    printed = train(
        **job,
        **ADAMW,
        **IN_ORDER,
        nproc=2,
        context_parallel=context_parallel,
        steps=3,
        global_batch=2,
    )

    steps = metrics_of(job["out"])
    assert_same_steps(
        steps, reference_run(load_model(job["model"]), batches_of(rows, 2, 3), **ADAMW)
    )
    assert [step.get("skipped") for step in steps] == [None, "no targets", None]
    assert "step 2 has no target tokens" in printed


def test_order_and_fresh_weights_do_not_depend_on_the_ranks(job, tmp_path):
    (job["model"] / "model.safetensors").unlink()
    runs = []
    for nproc, seed in (1, 5), (3, 5), (1, 6):
        job["out"] = tmp_path / f"run-{nproc}-{seed}"
        train(**job, from_scratch=True, nproc=nproc, seed=seed, epochs=2, global_batch=5)
        runs.append(metrics_of(job["out"]))
    assert_same_steps(runs[1], runs[0])
    targets = [[step["total_tokens"] for step in run] for run in runs]
    first, second = targets[0][: len(targets[0]) // 2], targets[0][len(targets[0]) // 2 :]
    assert (
        sum(first) == sum(second) == sum(label != -100 for row in ROWS for label in row["labels"])
    )
    assert first != second
    assert targets[2] != targets[0]


def test_fresh_weights_are_drawn_as_transformers_draws_them(job, tmp_path):
    job["model"] = save_model(tmp_path / "wide", "llama", hidden_size=128, pad_token_id=3)
    train(**job, from_scratch=True, lr=0, steps=1)
    weights = load_file(job["out"] / "final/model.safetensors")
    assert not weights["model.embed_tokens.weight"][3].any()
    for name, weight in weights.items():
        if weight.ndim == 1:
            assert (weight == ("norm" in name)).all(), name
        else:
            assert (weight.mean(), weight.std()) == pytest.approx((0, 0.1), abs=0.005), name


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_bf16_follows_fp32_at_far_positions_and_exports_as_the_source(job, tmp_path, recompute):
    # bf16 cannot tell 4090 from 4097, so a rotary table in it would be far off.
    job["model"] = save_model(
        tmp_path / "long", dtype=torch.bfloat16, max_position_embeddings=8192, initializer_range=0.3
    )
    ids = torch.randint(61, (4099,), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [{"input_ids": ids, "labels": [-100] * 3600 + ids[3600:]}]
    write_rows(job["data"], rows)
    train(**job | {"seq_len": 4099}, **ADAMW, dtype="bf16", recompute=recompute, steps=1, nproc=2)

    expected = reference_run(load_model(job["model"]), [rows], **ADAMW)
    assert_steps_within_bf16(metrics_of(job["out"]), expected)
    assert_first_gradients_within_bf16(job["out"], job["model"], rows)
    exported = load_file(job["out"] / "final/model.safetensors")
    assert {weight.dtype for weight in exported.values()} == {torch.bfloat16}


@pytest.mark.parametrize("stored", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_model_may_store_its_head(job, stored):
    expected = reference_run(load_model(job["model"]), batches_of(ROWS, 8, 2), **ADAMW)
    weights = load_file(job["model"] / "model.safetensors")
    table = weights.pop("model.embed_tokens.weight")
    save_file(
        weights | {f"{name}.weight": table.clone() for name in stored},
        job["model"] / "model.safetensors",
    )
    train(**job, **ADAMW, **IN_ORDER, steps=2)
    assert_same_steps(metrics_of(job["out"]), expected)


def test_rope_scaling_from_the_flag_is_trained_with_and_exported(job):
    train(**job, **IN_ORDER, rope_scaling="yarn:4", lr=0, steps=1)
    exported = load_model(job["out"] / "final")
    assert exported.config.rope_parameters["rope_type"] == "yarn"
    loss, _, targets = summed_loss(exported, ROWS[:8])
    assert metrics_of(job["out"])[0]["loss"] == pytest.approx(loss.item() / targets, rel=1e-5)
