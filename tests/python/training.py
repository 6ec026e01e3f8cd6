"""Tiny models and data, the command run on them, and transformers as the reference."""

import json
import math
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tensorboard.summary.writer.record_writer  # noqa: F401  (so that no fork has to load it)
import torch
import torch.distributed.launcher
import transformers

from shardwright import cli
from shardwright._extension import native
from shardwright.run import train as _train  # noqa: F401  (so that no fork has to load it)

DEVICE = os.environ.get("SHARDWRIGHT_TEST_DEVICE", "cpu")
ON_STAND_IN = "STAND_IN_FOLDER" in os.environ
ROOT = Path(__file__).parents[2]
VOCABULARY = 61
needs_fp8 = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9),
    reason="this GPU has no FP8 products",
)

# Sizes whose rows divide by few rank counts.
SMALL = dict(
    vocab_size=VOCABULARY,
    hidden_size=20,
    intermediate_size=35,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=64,
    initializer_range=0.1,
)
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
FAMILIES = {
    "llama": ("llama", dict(rope_parameters=LLAMA3_ROPE, attention_bias=True, mlp_bias=True)),
    "smollm2": ("llama", dict(tie_word_embeddings=True, pad_token_id=2, rms_norm_eps=1e-5)),
    "mistral": (
        "mistral",
        dict(sliding_window=5, head_dim=8, num_attention_heads=4, num_key_value_heads=2),
    ),
    "qwen2": (
        "qwen2",
        dict(
            tie_word_embeddings=True, use_sliding_window=True, sliding_window=4, max_window_layers=1
        ),
    ),
    "qwen3": ("qwen3", dict(head_dim=6, num_attention_heads=4, num_key_value_heads=2)),
}
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=7)
_LOCAL_EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=7)
_HEADS = dict(num_attention_heads=4, num_key_value_heads=2)
_QWEN3_5 = dict(
    head_dim=8,
    partial_rotary_factor=0.5,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=3,
    linear_num_value_heads=6,
    linear_key_head_dim=4,
    linear_value_head_dim=5,
)
_DEEPSEEK = dict(
    num_key_value_heads=2,
    n_routed_experts=8,
    num_experts_per_tok=3,
    n_group=4,
    topk_group=2,
    moe_intermediate_size=7,
    first_k_dense_replace=1,
    q_lora_rank=9,
    kv_lora_rank=7,
    qk_rope_head_dim=4,
    qk_nope_head_dim=6,
    v_head_dim=5,
    rope_parameters=dict(
        rope_type="yarn",
        factor=4.0,
        original_max_position_embeddings=16,
        mscale=1.0,
        mscale_all_dim=0.8,
    ),
)
_LONGROPE = dict(  # some rows are longer than 10, and some not
    rope_type="longrope",
    short_factor=[1.0, 1.1, 1.2],
    long_factor=[1.5, 3.0, 7.0],
    partial_rotary_factor=0.6,
)
# Those with blocks beyond attention and an MLP, or with other forms of them.
NEWER_FAMILIES = {
    "qwen3_moe": (
        "qwen3_moe",
        dict(_EXPERTS, **_HEADS, head_dim=6, num_hidden_layers=3, mlp_only_layers=[1]),
    ),
    "mixtral": ("mixtral", dict(_LOCAL_EXPERTS, sliding_window=5)),
    "granitemoe": (
        "granitemoe",
        dict(
            _LOCAL_EXPERTS,
            tie_word_embeddings=True,
            embedding_multiplier=3.0,
            attention_multiplier=0.6,
            residual_multiplier=0.4,
            logits_scaling=2.0,
        ),
    ),
    "qwen3_5": ("qwen3_5_text", dict(_QWEN3_5, linear_num_key_heads=1, linear_num_value_heads=2)),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        dict(_QWEN3_5, **_EXPERTS, shared_expert_intermediate_size=9),
    ),
    "gemma3": (
        "gemma3_text",
        dict(
            head_dim=6,
            sliding_window=4,
            layer_types=["sliding_attention", "full_attention"],
            query_pre_attn_scalar=11,
            final_logit_softcapping=3.0,
            rope_scaling=dict(rope_type="linear", factor=8.0),
        ),
    ),
    "phi3": (
        "phi3",
        dict(
            rope_parameters=_LONGROPE,
            original_max_position_embeddings=10,
            pad_token_id=2,
            eos_token_id=2,
        ),
    ),
    "gpt_oss": (
        "gpt_oss",
        dict(_LOCAL_EXPERTS, **_HEADS, head_dim=6, sliding_window=4, swiglu_limit=0.7),
    ),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK),
}
# Widths that all of a GPU's fused kernels accept.
WIDE = dict(
    hidden_size=64,
    intermediate_size=128,
    head_dim=32,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=64,
    max_position_embeddings=256,
)
ADAMW = dict(lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1, clip=0.7, warmup_steps=1)


def quick(*values):
    return pytest.param(*values, marks=pytest.mark.quick)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def save_model(folder, family="smollm2", dtype=torch.float32, max_shard_size="1GB", **changes):
    model_type, special = (FAMILIES | NEWER_FAMILIES)[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(SMALL | special | changes))
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # fresh norms and biases are ones and zeros, which hide mistakes
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if "correction" in name:
                buffer += 0.1 * torch.randn_like(buffer)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def load_model(folder, dtype=torch.float32):
    """A loop over experts takes any width."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.set_experts_implementation("eager")
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_rows(count, seed=0, longest=16):
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = generator.choices(range(VOCABULARY), k=generator.randint(3, longest))
        ids[1] = 2  # SmolLM2's padding token, which is also its end of turn
        prompt = generator.randint(1, len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def command(*words, **flags):
    line = [sys.executable, "-m", "shardwright", *map(str, words)]
    for name, value in flags.items():
        if value is not None:
            values = () if value is True else value if isinstance(value, tuple) else (value,)
            line += ["--" + name.replace("_", "-"), *map(str, values)]
    return line


def _checked(printed, status, expected_status):
    assert status == expected_status, printed
    assert "Traceback" not in printed
    return printed


def shardwright(*words, status=0, **flags):
    """Returns all that the command printed."""
    result = subprocess.run(
        command(*words, **flags), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return _checked(result.stdout, result.returncode, status)


def train(status=0, env=None, **flags):
    return in_a_fork(command("train", **dict(device=DEVICE, dtype="fp32") | flags)[3:], status, env)


def in_a_fork(words, status=0, env=None):
    """As `shardwright`, but in a fork of this process, so that it need not import torch."""
    arguments = ["shardwright", *words]

    def as_the_command():
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        sys.argv, sys.stdout, sys.stderr = arguments, sys.__stdout__, sys.__stderr__
        os.environ.update(env or {})
        cli.main()

    with tempfile.TemporaryFile("a+") as output:
        process = multiprocessing.get_context("fork").Process(target=as_the_command)
        process.start()
        process.join()
        output.seek(0)
        return _checked(output.read(), process.exitcode, status)


def metrics_of(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def summed_loss(model, rows):
    """Each row alone, so that nothing here knows of packing or padding."""
    loss, correct, targets = 0, 0, 0
    for row in rows:
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1].float()
        labels = torch.tensor(row.get("labels", row["input_ids"])[1:])
        loss = loss + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        correct += int((logits.argmax(1) == labels).sum())
        targets += int((labels != -100).sum())
    return loss, correct, targets


def reference_run(
    model, batches, lr, betas, weight_decay, clip, warmup_steps, lr_schedule="cosine"
):
    """Trains `model` in this process, and returns what metrics.jsonl should hold."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=betas)
    name = "constant_with_warmup" if lr_schedule == "constant" else lr_schedule
    schedule = transformers.get_scheduler(name, optimizer, warmup_steps, len(batches))
    steps = []
    for rows in batches:
        loss, correct, targets = summed_loss(model, rows)
        mean = loss / max(targets, 1)
        if targets:
            mean.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, clip or math.inf)
        steps.append(
            dict(
                loss=mean.item(),
                grad_norm=norm.item(),
                correct_tokens=correct,
                total_tokens=targets,
                lr=schedule.get_last_lr(),
            )
        )
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return steps


def batches_of(items, size, steps):
    """In file order, with a short step at the end of each epoch."""
    epoch = [items[start : start + size] for start in range(0, len(items), size)]
    return [epoch[step % len(epoch)] for step in range(steps)]


def packed_batches(rows, seq_len, size, steps):
    sequences, room = [], 0
    for row in rows:
        if len(row["input_ids"]) > room:
            sequences.append([])
            room = seq_len
        sequences[-1].append(row)
        room -= len(row["input_ids"])
    return [
        [row for sequence in batch for row in sequence]
        for batch in batches_of(sequences, size, steps)
    ]


def assert_same_steps(actual, expected, tolerance=1e-4):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        for key in ("loss", "grad_norm", "lr"):
            assert ours[key] == pytest.approx(theirs[key], rel=tolerance), (key, ours["step"])
        for key in ("total_tokens", "correct_tokens"):
            assert ours[key] == theirs[key], (key, ours["step"])


def assert_steps_within_bf16(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours["total_tokens"] == theirs["total_tokens"]
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.01), ours["step"]
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.03), ours["step"]


def assert_first_gradients_within_bf16(out, model, rows):
    """Each tensor's, to twice transformers' own error in bf16. A norm hides a wrong direction."""

    def first_moments(dtype):
        reference = load_model(model, dtype)
        loss, _, targets = summed_loss(reference, rows)
        (loss / targets).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), ADAMW["clip"])
        share = 1 - ADAMW["betas"][0]
        return {name: share * p.grad.float() for name, p in reference.named_parameters()}

    exact, rounded = first_moments(torch.float32), first_moments(torch.bfloat16)
    saved = native.checkpoint.Reader(out / "checkpoints/step-1")
    for name, moment in exact.items():
        ours, theirs = (m.dist(moment) for m in (saved.read(name, "exp_avg"), rounded[name]))
        assert ours <= 2 * theirs < moment.norm() / 2, (name, ours, theirs, moment.norm())


def assert_same_logits(actual, expected, tolerance=1e-3):
    ids = torch.arange(12).unsqueeze(0)
    ours, theirs = actual(ids).logits, expected(ids).logits
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
