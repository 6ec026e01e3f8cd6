"""Muon on any mesh, against torch.optim.Muon on each separate matrix."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint

from foreign import save_foreign
from rank_pool import on_ranks
from sessions import Reference, check_backward, make_rows, on_first_rank, open_session
from shardwright._extension import native
from shardwright.convert.export import export
from training import load_model, save_model

MUON = dict(optimizer="muon", muon_momentum=0.8)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in ("llama", "qwen3_moe", "qwen3_5"):
        save_model(folder / family, family)
    save_model(folder / "phi3", "phi3", rope_parameters={"rope_type": "default"})
    save_model(folder / "gpt_oss", "gpt_oss", intermediate_size=8)
    save_foreign(folder / "gpt2", "gpt2")
    return folder


def matrices_in(name, tensor, family):
    """Views, as [outputs, inputs] or its transpose."""
    if not (".layers." in name or ".h." in name) or tensor.dim() < 2 or "conv" in name:
        return []
    if tensor.dim() == 3:
        return [part for each in tensor for part in matrices_in(name, each, family)]
    if name.endswith("bias"):
        return []
    if "gate_up_proj" in name:
        return [tensor[:, 0::2], tensor[:, 1::2]] if family == "gpt_oss" else list(tensor.chunk(2))
    if "in_proj_qkv" in name:
        return list(tensor.split([4, 4, 10]))
    if "qkv_proj" in name:
        return list(tensor.split([20, 10, 10]))
    return list(tensor.chunk(3, 1)) if "c_attn" in name else [tensor]


def check_one_update(session, reference, family, muon, views):
    """From the same weights, so that the rounding of earlier steps does not add up."""
    model, rows = reference.model, make_rows(9, seed=len(muon.state))
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    check_backward(session, reference, rows)
    norm = torch.nn.utils.clip_grad_norm_(reference.trained, 0.7)
    for name, weight in model.named_parameters():
        for view, gradient in zip(views[name], matrices_in(name, weight.grad, family), strict=True):
            view.grad = gradient.clone()
        if views[name]:
            weight.grad = None
    muon.step()
    reference.optimizer.step()
    model.zero_grad()
    assert session.optim_step()["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    return before


def weights_of(session, folder):
    session.export(folder)
    return dict(load_model(folder).named_parameters())


@pytest.mark.parametrize(
    ("family", "implementation"),
    [
        *((family, "native") for family in ("llama", "phi3", "gpt_oss")),
        pytest.param("qwen3_moe", "native", marks=pytest.mark.quick),
        *((family, "transformers") for family in ("gpt2", "phi3", "gpt_oss", "qwen3_5")),
    ],
)
@on_ranks(1, 2, 4)
def test_each_matrix_moves_as_under_torchs_muon(models, tmp_path, family, implementation):
    mesh = dict(replicas=2) if dist.get_world_size() == 4 and family != "llama" else {}
    if mesh and implementation == "native" and family in ("qwen3_moe", "gpt_oss"):
        mesh = dict(expert_parallel=2)
    session = open_session(models / family, **MUON, **mesh, implementation=implementation)
    reference = Reference(load_model(models / family))
    theirs = dict(reference.model.named_parameters())
    views = {name: matrices_in(name, weight.detach(), family) for name, weight in theirs.items()}
    muon = torch.optim.Muon(
        [view for each in views.values() for view in each],
        3e-3,
        0.1,
        0.8,
        adjust_lr_fn="match_rms_adamw",
    )
    for step in range(2):
        before = check_one_update(session, reference, family, muon, views)
        for name, ours in weights_of(session, tmp_path / str(step)).items():
            # Five iterations in bf16 turn one rounding of their input into a few percent.
            share = 0.06 if views[name] else 1e-2
            assert ours.dist(theirs[name]) <= share * theirs[name].dist(before[name]) + 1e-7, name
            theirs[name].data.copy_(ours)


@pytest.mark.parametrize(
    "more", [{}, dict(lora_rank=3), dict(state_dtype="bf16", dtype="bf16")], ids=str
)
@on_ranks(4)
def test_it_resumes_on_any_mesh(models, tmp_path, more):
    def step(session):
        return session.forward_backward(make_rows(9)) | session.optim_step()

    first = open_session(models / "qwen3_moe", **MUON, **more, expert_parallel=2)
    step(first)
    first.save(tmp_path / "saved")
    expected = [step(first) for _ in range(3)]
    assert expected[-1]["loss"] < expected[0]["loss"]
    for mesh, tolerance in (
        (dict(expert_parallel=2), 0),
        (dict(replicas=2, expert_parallel=1), 0.03),
    ):
        second = open_session(models / "qwen3_moe", **MUON, **more, **mesh)
        second.load(tmp_path / "saved")
        second.save(tmp_path / str(tolerance))
        saved, again = (
            native.checkpoint.Reader(tmp_path / name) for name in ("saved", str(tolerance))
        )
        for info in saved.tensors():
            for role in info.state:
                assert torch.equal(saved.read(info.name, role), again.read(info.name, role))
        assert [step(second) for _ in range(3)] == [
            pytest.approx(each, rel=tolerance, abs=0) for each in expected
        ]
    on_first_rank(lambda: export(tmp_path / "saved", tmp_path / "dcp", "dcp"))
    keys = (
        torch.distributed.checkpoint.FileSystemReader(tmp_path / "dcp")
        .read_metadata()
        .state_dict_metadata
    )
    assert "optimizer.param_groups.0.ns_steps" in keys


@on_ranks(2)
def test_a_gradient_that_is_not_finite_changes_nothing(models):
    sessions = [open_session(models / "llama", **MUON) for _ in range(2)]
    sessions[0].forward_backward(make_rows(3), lambda rows, logprobs: sum(logprobs[0]) * torch.inf)
    assert not torch.tensor(sessions[0].optim_step()["grad_norm"]).isfinite()
    for session in sessions:
        session.forward_backward(make_rows(3))
        session.optim_step()
    torch.testing.assert_close(*(dict(each.named_weights()) for each in sessions), rtol=0, atol=0)
