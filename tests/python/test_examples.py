"""The examples, as a user runs them. `make demo` and `make recipe` run the two long ones whole."""

import os
import runpy
import subprocess
import sys

import pytest
from transformers import AutoTokenizer, GenerationConfig

from pretrained import MODEL, REVISION, needs_the_hub
from shardwright._native import native_dir
from training import (
    DEVICE,
    ROOT,
    assert_same_logits,
    load_model,
    metrics_of,
    random_rows,
    reference_run,
    save_model,
    shardwright,
    train,
)


def run(*command, **variables):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | variables
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


def build(folder, example, compiler):
    """With every installed header, so that both compilers see each."""
    headers = (native_dir() / "include").rglob("*.h")
    (folder / "all.h").write_text("".join(f'#include "{header}"\n' for header in headers))
    flags = f"-Wall -Wextra -Wno-missing-field-initializers -Werror -include {folder / 'all.h'}"
    package = f"-DCMAKE_PREFIX_PATH={native_dir()}"
    run("cmake", "-S", ROOT / "examples/cpp", "-B", folder, package, CXX=compiler)
    run("cmake", folder, f"-DCMAKE_CXX_FLAGS={flags}")
    run("cmake", "--build", folder, "--target", example)
    return folder / example


def losses(*command, ranks=1):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    printed = run(*(torchrun if ranks > 1 else []), *command, **ON_CPU)
    return [float(line.split()[-1]) for line in printed.splitlines()]


def test_a_cpp_project_finds_the_package_and_shards_its_module(tmp_path):
    program = build(tmp_path, "regression", "clang++")
    alone, sharded = losses(program), losses(program, tmp_path / "saved", ranks=2)
    assert sharded[:2] == pytest.approx(alone[:2], rel=1e-3)
    assert sharded[-1] < sharded[0] / 20
    shardwright("checkpoint", "verify", tmp_path / "saved")


def test_a_cpp_project_fine_tunes_a_hugging_face_model(tmp_path):
    program, model = build(tmp_path, "fine_tune", "g++"), save_model(tmp_path / "model")
    rows = [{"input_ids": row["input_ids"]} for row in random_rows(5)]
    lines = (" ".join(map(str, row["input_ids"])) for row in rows)
    (tmp_path / "rows.txt").write_text("\n".join(lines))
    ours = losses(program, model, tmp_path / "rows.txt", tmp_path / "tuned", ranks=2)
    reference = load_model(model)
    steps = reference_run(reference, [rows] * 10, 1e-4, (0.9, 0.999), 0.01, 1, 0, "constant")
    assert ours == pytest.approx([step["loss"] for step in steps], rel=1e-4)
    assert_same_logits(load_model(tmp_path / "tuned"), reference)


@needs_the_hub
def test_a_real_model_learns_its_new_name(tmp_path):
    lines = (ROOT / "examples/chat.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "chat.jsonl").write_text(
        2 * next(line for line in lines if '"Who are you?"' in line)
    )
    shardwright(
        "train",
        model=MODEL,
        revision=REVISION,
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
def test_the_export_stops_at_the_end_of_turn_that_it_was_taught(tmp_path):
    model = save_model(
        tmp_path / "model", vocab_size=49152, eos_token_id=0, max_position_embeddings=128
    )
    tokenizer = AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
    template, tokenizer.chat_template = tokenizer.chat_template, None
    tokenizer.save_pretrained(model)
    (tmp_path / "chat.jinja").write_text(template)
    train(
        model=model,
        data=ROOT / "examples/chat.jsonl",
        out=tmp_path / "run",
        chat_template=tmp_path / "chat.jinja",
        steps=1,
    )
    final = tmp_path / "run/final"
    end_of_turn = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert GenerationConfig.from_pretrained(final).eos_token_id == [0, end_of_turn]
    assert AutoTokenizer.from_pretrained(final).chat_template == template


@needs_the_hub
def test_the_grpo_example_takes_its_steps(tmp_path):
    model = save_model(tmp_path, vocab_size=49152, max_position_embeddings=256)
    AutoTokenizer.from_pretrained(MODEL, revision=REVISION).save_pretrained(model)
    printed = run(sys.executable, ROOT / "examples/grpo.py", "--model", model, "--steps", 2)
    assert printed.count(" reward ") == 2


@pytest.mark.slow
@needs_the_hub
def test_the_lora_recipe_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    printed = train(config="examples/lora.yaml", revision=REVISION, out=tmp_path, stop_after=1)
    assert "(2,442,240 trained) in 31 units, on 1 replica(s) x 2 shard(s) x 2 context" in printed
    assert 0 < metrics_of(tmp_path)[0]["loss"] < 5
