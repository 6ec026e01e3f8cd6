"""The command on models whose forward is transformers', against transformers in one process."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from foreign import FOREIGN, UNPACKED, load_foreign, save_foreign
from training import (
    ADAMW,
    assert_same_logits,
    assert_same_steps,
    assert_steps_within_bf16,
    batches_of,
    edit_json,
    in_a_fork,
    metrics_of,
    packed_batches,
    quick,
    random_rows,
    reference_run,
    save_model,
    slow,
    train,
    write_rows,
)

ROWS = random_rows(24)
STEPS = dict(steps=3, global_batch=3, seq_len=32, shuffle="false", **ADAMW)
# test_session.py trains every family, on ranks that are started once.
MARKS = dict(gemma2=quick, gpt_neox=pytest.param, lfm2=pytest.param)


@pytest.fixture
def job(tmp_path):
    return {"data": write_rows(tmp_path / "rows.jsonl", ROWS), "out": tmp_path / "run", **STEPS}


def weights_in(folder, name="model.safetensors"):
    return load_file(folder / name)


def assert_same_files(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(actual[name], tensor), name


@pytest.mark.gpu
@pytest.mark.parametrize("family", [MARKS.get(each, slow)(each) for each in FOREIGN])
def test_packed_rows_on_two_ranks_give_one_processs_result(tmp_path, job, family):
    model = save_foreign(tmp_path / "model", family)
    printed = train(model=model, nproc=2, **job)
    assert "implementation: transformers, since" in printed
    assert ("padded and not packed" in printed) == (family in UNPACKED)
    assert "warning" not in printed.replace("warning: 2 ranks share", "")
    reference = load_foreign(model)
    expected = reference_run(reference, packed_batches(ROWS, 32, 3, 3), **ADAMW)
    assert_same_steps(metrics_of(job["out"]), expected)
    assert_same_logits(load_foreign(job["out"] / "final"), reference)
    assert weights_in(job["out"] / "final").keys() == weights_in(model).keys()


def test_a_native_family_gives_the_same_steps_either_way(tmp_path, job):
    model = save_model(tmp_path / "model", "qwen2")
    assert "implementation: native\n" in train(model=model, **job, stop_after=1)
    printed = train(model=model, **job, implementation="transformers", recompute="full")
    assert "implementation: transformers\n" in printed
    expected = reference_run(load_foreign(model), packed_batches(ROWS, 32, 3, 3), **ADAMW)
    assert_same_steps(metrics_of(job["out"]), expected)


@pytest.mark.gpu
def test_bf16_unpacked_with_evaluation(tmp_path, job):
    model = save_foreign(tmp_path / "model", "glm4_moe", torch.bfloat16)
    train(model=model, **job, dtype="bf16", pack="false", eval_data=job["data"])
    expected = reference_run(load_foreign(model), batches_of(ROWS, 3, 3), **ADAMW)
    assert_steps_within_bf16(metrics_of(job["out"]), expected)
    assert metrics_of(job["out"])[-1]["eval_loss"] > 0


def test_a_resume_needs_no_model_and_each_export_is_the_same(tmp_path, job):
    model = save_foreign(tmp_path / "model", "olmoe")
    train(model=model, **job | {"out": tmp_path / "whole"})
    train(model=model, **job, stop_after=1)
    shutil.rmtree(model)
    train(model=model, **job)
    in_a_fork(["checkpoint", "export", str(job["out"]), str(tmp_path / "exported")])
    for folder in (job["out"] / "final", tmp_path / "exported"):
        assert_same_files(weights_in(folder), weights_in(tmp_path / "whole/final"))


def test_lora_is_pefts_and_merges(tmp_path, job):
    model = save_foreign(tmp_path / "model", "gpt2")
    config = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=True
    )
    reference = peft.get_peft_model(load_foreign(model), config)
    reference.save_pretrained(tmp_path / "adapter")
    train(model=model, adapter=tmp_path / "adapter", nproc=2, **job)
    expected = reference_run(reference, packed_batches(ROWS, 32, 3, 3), **ADAMW)
    assert_same_steps(metrics_of(job["out"]), expected)
    adapted = peft.PeftModel.from_pretrained(load_foreign(model), job["out"] / "final")
    assert_same_logits(adapted, reference)
    in_a_fork(["checkpoint", "export", str(job["out"]), str(tmp_path / "merged")])
    assert_same_logits(load_foreign(tmp_path / "merged"), reference)


OWN_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, position_ids=None, **options):
        output = super().forward(input_ids, position_ids=position_ids, **options)
        output.logits = output.logits + torch.sin(output.logits)
        return output
"""


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path, job):
    model = save_model(tmp_path / "model", "llama")
    reference = load_foreign(model)
    reference.lm_head.register_forward_hook(lambda _, __, logits: logits + torch.sin(logits))
    (model / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(model / "config.json", model_type="own", auto_map=classes)
    job |= dict(model=model, env={"HF_MODULES_CACHE": str(tmp_path / "modules")})
    assert "--trust-remote-code" in train(status=2, **job)
    assert "logits exist at once" in train(trust_remote_code=True, **job)
    expected = reference_run(reference, packed_batches(ROWS, 32, 3, 3), **ADAMW)
    assert_same_steps(metrics_of(job["out"]), expected)
    assert (job["out"] / "final/own.py").read_text() == OWN_CODE


def spoil(change):
    def apply(model):
        weights = weights_in(model)
        change(weights)
        save_file(weights, model / "model.safetensors", {"format": "pt"})

    return apply


def configure(**changes):
    return lambda model: edit_json(model / "config.json", **changes)


REFUSED = {
    "--context-parallel needs native code": (None, dict(context_parallel=2, nproc=2)),
    "--dtype fp8 needs native code": (None, dict(dtype="fp8")),
    "--tiled-mlp needs native code": (None, dict(tiled_mlp=True)),
    "--recompute selective needs native code": (None, dict(recompute="selective")),
    "--implementation transformers": (None, dict(implementation="native")),
    "at most 32 tokens": (None, dict(seq_len=33)),
    "matches no layer": (None, dict(lora_rank=2, lora_targets="q_proj")),
    "lacks transformer.ln_f.bias": (spoil(lambda w: w.pop("transformer.ln_f.bias")), {}),
    "holds odd": (spoil(lambda w: w.update(odd=torch.ones(1))), {}),
    "another shape for transformer.wpe": (configure(n_positions=40), {}),
    "tie_word_embeddings": (spoil(lambda w: w.update({"lm_head.weight": torch.ones(61, 16)})), {}),
    "quantization_config": (configure(quantization_config={"quant_method": "gptq"}), {}),
    "no_such_family": (configure(model_type="no_such_family"), {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_trained_is_refused_by_name(tmp_path, job, message):
    model = save_foreign(tmp_path / "model", "gpt2")
    change, flags = REFUSED[message]
    if change:
        change(model)
    assert message in train(status=2, model=model, **job | flags)
    assert not job["out"].exists()


def test_dropout_is_off_and_says_so(tmp_path, job):
    model = save_foreign(tmp_path / "model", "gpt2", resid_pdrop=0.5)
    assert "resid_pdrop of config.json" in train(model=model, **job)
    expected = reference_run(load_foreign(model), packed_batches(ROWS, 32, 3, 3), **ADAMW)
    assert_same_steps(metrics_of(job["out"]), expected)
    assert json.loads((job["out"] / "final/config.json").read_text())["resid_pdrop"] == 0.5
