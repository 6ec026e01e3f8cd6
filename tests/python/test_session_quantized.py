"""A base in NF4 or int8, against bitsandbytes under transformers and PEFT."""

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from foreign import load_foreign, save_foreign
from rank_pool import on_ranks
from sessions import Reference, check_forward, check_steps, make_rows, on_first_rank, open_session
from shardwright.convert.export import export
from shardwright.errors import InputError
from training import WIDE, assert_same_logits, edit_json, load_model, save_model


def uncompiled(test):
    """bitsandbytes would compile its operators on each rank, which takes a minute."""
    return torch.compiler.set_stance("force_eager")(test)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in ("llama", "qwen3_moe", "gpt_oss"):
        save_model(folder / family, family)
    # A row's first output of the delta rule can be near zero, and is normed. With the usual eps,
    # half a unit in the weights' last place moves transformers' own third norm by 2e-4.
    save_model(folder / "qwen3_5", "qwen3_5", rms_norm_eps=1e-3)
    save_model(folder / "wide", "qwen2", **WIDE)
    for family in ("gpt2", "olmoe"):
        save_foreign(folder / family, family)
    for name, config in {
        "nf4": four_bits(llm_int8_skip_modules=["lm_head", "model.layers.1.mlp.up_proj"]),
        "nested": four_bits(bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage=torch.bfloat16),
        "int8": transformers.BitsAndBytesConfig(load_in_8bit=True),
    }.items():
        load_quantized(folder / "wide", config).save_pretrained(
            folder / name, max_shard_size="20KB"
        )
    return folder


def four_bits(**more):
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **more)


def load_quantized(folder, config=None):
    options = {"quantization_config": config} if config else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", **options
    )
    return model.train()  # in eval, some CPUs get a kernel that rounds to bf16


def rounded(matrix, kind):
    if kind == "nf4":
        return bnb.dequantize_4bit(
            *bnb.quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4")
        ).view(matrix.shape)
    scales = matrix.abs().amax(1, keepdim=True)
    return (matrix / scales * 127).round() * scales / 127


def with_rounded_weights(folder, kind):
    model = load_model(folder)
    for name, weight in model.named_parameters():
        is_in_layer = ".layers." in name or ".h." in name
        if (
            not is_in_layer
            or name.endswith(("bias", ".gate.weight", "router.weight"))
            or "conv" in name
        ):
            continue
        if weight.dim() == 3:
            weight.data = torch.stack([rounded(each, kind) for each in weight.data])
        elif weight.dim() == 2:
            weight.data = (
                rounded(weight.data.T, kind).T if ".h." in name else rounded(weight.data, kind)
            )
    return model


@pytest.mark.parametrize("features", [{}, dict(use_dora=True, train_modules=["k_proj"])], ids=str)
@on_ranks(1, 3)
@uncompiled
def test_nf4_has_the_steps_of_peft_on_bitsandbytes(models, tmp_path, features):
    session = open_session(models / "wide", lora_rank=4, quantize="nf4", **features)
    session.export(tmp_path / "start")
    skipped = [f"model.layers.{i}.self_attn.k_proj" for i in range(2) if features]
    base = load_quantized(models / "wide", four_bits(llm_int8_skip_modules=["lm_head", *skipped]))
    reference = peft.PeftModel.from_pretrained(base, tmp_path / "start", is_trainable=True)
    check_steps(session, Reference(reference.train()))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param("qwen3_moe", "nf4", marks=pytest.mark.quick),
        pytest.param("llama", "int8", marks=pytest.mark.quick),
        ("llama", "nf4"),
        ("gpt_oss", "int8"),
        ("qwen3_5", "nf4"),
        ("gpt2", "nf4"),
        ("olmoe", "nf4"),
    ],
)
@on_ranks(2, 4)
@uncompiled
def test_any_mesh_trains_and_merges_the_same_rounded_base(models, tmp_path, family, kind):
    mesh = dict(expert_parallel=2) if family in ("qwen3_moe", "gpt_oss") else {}
    mesh |= dict(recompute="full", micro_batch=1) if dist.get_world_size() == 4 else {}
    targets = ["q_proj", "o_proj"] if family == "olmoe" else None
    session = open_session(
        models / family, lora_rank=2, lora_targets=targets, quantize=kind, **mesh
    )
    session.export(tmp_path / "start")
    base = with_rounded_weights(models / family, kind)
    reference = peft.PeftModel.from_pretrained(base, tmp_path / "start", is_trainable=True)
    check_steps(session, Reference(reference))
    session.save(tmp_path / "checkpoint")
    on_first_rank(lambda: export(tmp_path / "checkpoint", tmp_path / "merged"))
    assert_same_logits(load_model(tmp_path / "merged"), reference, 1e-4)
    merged = load_file(tmp_path / "merged/model.safetensors")
    torch.testing.assert_close(dict(session.named_weights()), merged, check_device=False)


@on_ranks(1)
@uncompiled
def test_a_merge_rounds_a_foreign_stack_of_experts_as_the_run_did(tmp_path):
    settings = dict(lora_rank=2, lora_targets=["q_proj"], implementation="transformers")
    model = save_model(tmp_path / "model", "gpt_oss", intermediate_size=8)  # as grouped_mm needs
    session = open_session(model, quantize="nf4", **settings)
    session.save(tmp_path / "checkpoint")
    export(tmp_path / "checkpoint", tmp_path / "merged")
    merged, ids = load_model(tmp_path / "merged"), [1, 5, 9, 4, 7]
    merged.set_experts_implementation("eager")
    logits = merged(torch.tensor([ids])).logits[0, :-1]
    expected = logits.log_softmax(1)[range(4), ids[1:]]
    torch.testing.assert_close(session.forward([{"input_ids": ids}])[0]["logprobs"], expected)


@pytest.mark.parametrize("stored", ["nf4", "nested", "int8"])
@on_ranks(3)
@uncompiled
def test_a_model_that_bitsandbytes_saved_loads_with_its_values(models, tmp_path, stored):
    expected = load_foreign(models / "wide")
    for name, module in load_quantized(models / stored).named_modules():
        weight = getattr(module, "weight", None)
        if hasattr(weight, "quant_state"):
            values = bnb.dequantize_4bit(weight.data, weight.quant_state)
        elif hasattr(weight, "SCB"):
            values = weight.data * weight.SCB[:, None] / 127
        else:
            continue
        expected.get_submodule(name).weight.data = values
    session = open_session(models / stored, lora_rank=2)
    assert session.settings["quantize"] == ("int8" if stored == "int8" else "nf4")
    for name, weight in session.named_weights():
        torch.testing.assert_close(weight.cpu(), expected.get_parameter(name), rtol=1e-6, atol=0)
    check_forward(session, expected, make_rows(3))
    session.save(tmp_path / "checkpoint")
    on_first_rank(lambda: export(tmp_path / "checkpoint", tmp_path / "merged"))
    assert_same_logits(load_foreign(tmp_path / "merged"), expected, 1e-4)


@on_ranks(2)
@uncompiled
def test_in_bf16_the_weights_are_bitsandbytes_to_the_bit(models):
    session = open_session(models / "wide", lora_rank=2, quantize="nf4", dtype="bf16")
    stored = load_file(models / "wide/model.safetensors")
    for name, weight in session.named_weights():
        if name.endswith("proj.weight"):
            assert torch.equal(weight.cpu(), rounded(stored[name].bfloat16(), "nf4")), name
    exact = open_session(models / "wide", lora_rank=2, quantize="nf4")
    ours, theirs = (
        each.forward_backward(make_rows(5)) | each.optim_step() for each in (session, exact)
    )
    assert ours == pytest.approx(theirs, rel=0.05)


@on_ranks(1)
@uncompiled
def test_what_cannot_be_quantized_or_read_says_what_would_work(models, tmp_path):
    def refused(message, model, **settings):
        with pytest.raises(InputError, match=message):
            open_session(model, **settings)

    refused("give --lora-rank, or leave out --quantize", models / "llama", quantize="nf4")
    refused("give --lora-rank, or the unquantized model", models / "nf4")
    refused("as a teacher or a reference must be", models / "nf4", frozen=True)
    refused("another format", models / "nf4", lora_rank=2, quantize="int8")
    refused("give --dtype bf16", models / "wide", lora_rank=2, quantize="nf4", dtype="fp8")
    refused("only into a native", models / "nf4", lora_rank=2, implementation="transformers")
    load_quantized(models / "wide", four_bits()).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight.absmax"
    save_file(weights | {name: weights[name][1:]}, tmp_path / "model.safetensors")
    refused(f"{name} has 508 bytes", tmp_path, lora_rank=2)
    for config in ({"quant_method": "awq"}, {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}):
        edit_json(tmp_path / "config.json", quantization_config=config)
        refused("only bitsandbytes' NF4 and int8 are read", tmp_path, lora_rank=2)
