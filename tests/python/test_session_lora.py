"""Each kind of LoRA adapter against PEFT, and several adapters on one base."""

import peft
import pytest
import torch

from foreign import load_foreign, save_foreign
from rank_pool import on_ranks
from sessions import Reference, check_forward, check_steps, make_rows, on_first_rank, open_session
from shardwright.convert.export import export
from shardwright.errors import InputError
from training import assert_same_logits, save_model

TABLES = ["embed_tokens", "lm_head"]
KINDS = {
    "tables": dict(target_modules=["v_proj", *TABLES]),
    "dora": dict(target_modules=["q_proj", "v_proj", "down_proj", *TABLES], use_dora=True),
    "patterns": dict(
        target_modules="all-linear",
        use_rslora=True,
        rank_pattern={r"layers\.0\..*k_proj": 1, "k_proj": 5, "up_proj": 2},
        alpha_pattern={"k_proj": 3, "o_proj": 1.5},
    ),
    "modules": dict(
        target_modules=["q_proj", "up_proj"], modules_to_save=["k_proj", "norm", "1.mlp", *TABLES]
    ),
    "tied copies": dict(
        target_modules=["o_proj"], modules_to_save=TABLES, ensure_weight_tying=True
    ),
    "head copy": dict(target_modules=["embed_tokens"], modules_to_save=["lm_head"]),
    "tokens": dict(target_modules=["o_proj"], trainable_token_indices=[60, 2, 7]),
}
CASES = [
    *((family, "native", kind) for family in ("smollm2", "llama") for kind in KINDS),
    *(("gemma2", "transformers", kind) for kind in ("tables", "dora", "modules", "tokens")),
    ("phi", "transformers", "head copy"),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in ("smollm2", "llama"):
        save_model(folder / family, family)
    for family in ("gemma2", "phi", "gpt2"):
        save_foreign(folder / family, family)
    return folder


def adapted(model, seed=0, **config):
    """Moved off its start, where half of the gradients are zero."""
    torch.manual_seed(seed)
    result = peft.get_peft_model(load_foreign(model), peft.LoraConfig(**dict(r=3) | config))
    with torch.no_grad():
        for parameter in result.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    return result


def check_exports(session, model, reference, folder):
    session.export(folder / "peft")
    session.save(folder / "checkpoint")

    def check():
        assert_same_logits(
            peft.PeftModel.from_pretrained(load_foreign(model), folder / "peft"), reference, 1e-4
        )
        export(folder / "checkpoint", folder / "merged")
        assert_same_logits(load_foreign(folder / "merged"), reference, 1e-4)

    on_first_rank(check)
    merged = load_foreign(folder / "merged").state_dict()
    for name, weight in session.named_weights():
        torch.testing.assert_close(weight, merged[name], check_device=False)


@pytest.mark.parametrize(
    ("family", "implementation", "kind"),
    [
        pytest.param(*case, marks=[pytest.mark.quick] * (case == ("smollm2", "native", "dora")))
        for case in CASES
    ],
)
@on_ranks(2)
def test_each_kind_has_pefts_steps_and_exports(models, tmp_path, family, implementation, kind):
    reference = adapted(models / family, **KINDS[kind])
    on_first_rank(lambda: reference.save_pretrained(tmp_path / "start"))
    mesh = (
        dict(recompute="selective", context_parallel=2)
        if family == "smollm2"
        else dict(recompute="full")
    )
    session = open_session(
        models / family, adapter=tmp_path / "start", implementation=implementation, **mesh
    )
    check_steps(session, Reference(reference))
    check_forward(session, load_foreign(models / family), make_rows(3), adapter=False)
    check_exports(session, models / family, reference, tmp_path)


@on_ranks(1)
def test_one_adapter_for_both_tied_tables_is_refused(models, tmp_path):
    config = peft.LoraConfig(target_modules=TABLES, ensure_weight_tying=True)
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="share one adapter"):
        open_session(models / "smollm2", adapter=tmp_path)


@pytest.mark.parametrize("family", ["smollm2", "gpt2"])
@on_ranks(1, 3)
def test_a_fresh_adapter_of_any_kind_changes_nothing_and_peft_goes_on_alike(
    models, tmp_path, family
):
    names = ["all-linear", "lm_head", "wte" if family == "gpt2" else "embed_tokens"]
    session = open_session(
        models / family,
        lora_rank=2,
        lora_targets=names,
        use_dora=True,
        use_rslora=True,
        lora_rank_pattern={"lm_head": 5},
        lora_alpha_pattern=[r".*\.0\..*=7"],
        train_modules=["ln_f" if family == "gpt2" else "norm"],
    )
    base = load_foreign(models / family)
    check_forward(session, base, make_rows(3))
    session.export(tmp_path / "start")
    reference = peft.PeftModel.from_pretrained(base, tmp_path / "start", is_trainable=True)
    check_steps(session, Reference(reference))
    check_exports(session, models / family, reference, tmp_path)


@on_ranks(2)
def test_dropout_with_dora_and_on_the_head_is_the_same_on_any_mesh(models):
    def norm(**settings):
        lora = dict(
            lora_rank=2, lora_targets=["all-linear", *TABLES], use_dora=True, lora_dropout=0.3
        )
        session = open_session(models / "llama", **lora | settings)
        for _ in range(2):
            session.forward_backward(make_rows(5))
            result = session.optim_step()["grad_norm"]
        return result

    expected = norm()
    assert norm(context_parallel=2, recompute="selective") == pytest.approx(expected, rel=1e-5)
    assert norm(tiled_mlp=True, recompute="full") == pytest.approx(expected, rel=1e-5)
    assert norm(implementation="transformers", micro_batch=1) == pytest.approx(expected, rel=1e-5)
    assert norm(lora_dropout=0) != pytest.approx(expected, rel=1e-3)


@on_ranks(2)
def test_a_frozen_table_in_an_adapter_must_be_the_bases(models, tmp_path):
    other = adapted(models / "llama", **KINDS["tables"])
    other.get_input_embeddings().weight.data[60] += 1  # on the last rank alone
    on_first_rank(lambda: other.save_pretrained(tmp_path))
    with pytest.raises(InputError, match=r"frozen model.embed_tokens.weight that differs"):
        open_session(models / "llama", adapter=tmp_path)


@on_ranks(2)
def test_adapters_take_turns_each_with_its_own_optimizer(models, tmp_path):
    config = dict(target_modules=["q_proj", "down_proj"], modules_to_save=["norm"])
    models_by_name = {
        name: adapted(models / "llama", seed, **config)
        for seed, name in enumerate(("default", "b"))
    }
    models_by_name["wide"] = adapted(models / "llama", lora_alpha=99, **config)
    models_by_name["other"] = adapted(models / "llama", target_modules=["v_proj"])
    for name, model in models_by_name.items():
        on_first_rank(lambda model=model, name=name: model.save_pretrained(tmp_path / name))
    session = open_session(models / "llama", adapter=tmp_path / "default")
    session.add_adapter("b", tmp_path / "b")
    session.add_adapter("fresh")
    for name, message in {"wide": "has the alpha 99", "other": "they lack", "b": "already"}.items():
        with pytest.raises(InputError, match=message):
            session.add_adapter(name, tmp_path / name)

    references = {name: Reference(models_by_name[name]) for name in ("default", "b")}
    for name in ("default", "b", "default", "b"):
        session.use_adapter(name)
        check_steps(session, references[name])

    rows = make_rows(4)
    assert session.forward_backward(rows) == references["b"].forward_backward(rows)
    session.use_adapter("fresh")
    check_forward(session, load_foreign(models / "llama"), rows)
    for call in (session.optim_step, lambda: session.forward_backward(rows)):
        with pytest.raises(InputError, match="'b' has gradients"):
            call()
    session.use_adapter("b")
    assert session.optim_step() == references["b"].optim_step()
    session.remove_adapter("fresh")
    with pytest.raises(InputError, match="no adapter 'fresh'"):
        session.use_adapter("fresh")
