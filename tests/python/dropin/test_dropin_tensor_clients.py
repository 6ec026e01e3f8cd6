"""Real programs that put FSDP2 over tensor parallelism, with and without the patch."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from twin import assert_close

import shardwright
from rank_pool import DEVICE, on_ranks
from training import save_model

STEPS = 3


@contextlib.contextmanager
def patched(on):
    if on:
        shardwright.patch()
    try:
        yield
    finally:
        shardwright.unpatch()


def tokens_for(step, data_rank, vocabulary):
    generator = torch.Generator().manual_seed(10 * step + data_rank)
    return torch.randint(vocabulary, (2, 9), generator=generator).to(DEVICE)


class Titan:
    """torchtitan's Trainer takes a GPU for granted, so this makes its calls in its order."""

    def __init__(self, folder):
        from torchtitan.components.checkpoint import CheckpointManager
        from torchtitan.config import JobConfig
        from torchtitan.distributed import ParallelDims
        from torchtitan.protocols.train_spec import get_train_spec

        self.config = config = JobConfig()
        config.training.seq_len, config.training.mixed_precision_param = 8, "float32"
        config.activation_checkpoint.mode = "selective"
        config.activation_checkpoint.selective_ac_option = "op"
        config.optimizer.implementation, config.optimizer.eps = "foreach", 1e-4
        config.checkpoint.enable, config.checkpoint.interval, config.checkpoint.keep_latest_k = (
            True,
            1,
            0,
        )
        self.dims = ParallelDims(
            dp_replicate=1, dp_shard=2, cp=1, tp=2, pp=1, ep=1, etp=1, world_size=4
        )
        with mock.patch("torchtitan.distributed.parallel_dims.device_type", DEVICE):
            self.dims.build_mesh()

        spec = get_train_spec("llama3")
        arguments = spec.model_args["debugmodel"]
        arguments.update_from_config(config)
        self.vocabulary = arguments.vocab_size
        with torch.device("meta"):
            self.model = spec.model_cls(arguments)
        spec.parallelize_fn(self.model, self.dims, config).to_empty(device=DEVICE)
        for unit in self.model.modules():
            if isinstance(unit, torch.distributed.fsdp.FSDPModule):
                unit.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM
        torch.manual_seed(dist.get_rank())
        # These ranks share a GPU, and DTensor would draw on that of each one's number.
        with torch.no_grad(), mock.patch("torch.cuda.device_count", lambda: 1):
            self.model.init_weights()
        self.optimizers = spec.build_optimizers_fn([self.model], config.optimizer, self.dims)
        self.schedules = spec.build_lr_schedulers_fn(self.optimizers, config.lr_scheduler, STEPS)
        self.loss = spec.build_loss_fn(config)
        parts = ([self.model], self.optimizers, self.schedules, {}, config.checkpoint, None)
        self.checkpoints = CheckpointManager(None, *parts, base_folder=str(folder))
        del self.checkpoints.states["dataloader"]

    def step(self, step):
        from torchtitan.distributed.utils import clip_grad_norm_

        ids = tokens_for(step, self.dims.get_mesh("batch").get_local_rank(), self.vocabulary)
        self.optimizers.zero_grad()
        with torch.distributed.tensor.parallel.loss_parallel():
            loss = self.loss(self.model(ids[:, :-1]), ids[:, 1:]) / 32
            loss.backward()
        norm = clip_grad_norm_(list(self.model.parameters()), 1.0, foreach=True)
        self.optimizers.step()
        self.schedules.step()
        return torch.stack([loss.detach().full_tensor(), norm])


@on_ranks(4)
def test_torchtitans_llama_trains_alike_and_resumes_by_its_own_checkpointer(tmp_path):
    def start(is_patched, name):
        with patched(is_patched):
            titan = Titan(tmp_path / name)
        assert shardwright.is_sharded(titan.model) == is_patched
        return titan

    theirs, ours = start(False, "theirs"), start(True, "ours")
    ours.model.load_state_dict(theirs.model.state_dict())
    for step in range(STEPS):
        assert_close(last := ours.step(step), theirs.step(step))
        if step == STEPS - 2:
            ours.checkpoints.save(step + 1)
    for (name, a), b in zip(ours.model.named_parameters(), theirs.model.parameters(), strict=True):
        assert a.placements == b.placements
        assert_close(a.grad.to_local(), b.grad.to_local(), name)

    resumed = start(True, "ours")
    assert resumed.checkpoints.load()
    assert_close(resumed.step(STEPS - 1), last, tolerance=0)
    assert_close(resumed.model.output.weight, ours.model.output.weight, tolerance=0)


@on_ranks(4)
def test_transformers_tp_plan_trains_alike(tmp_path):
    from transformers.distributed import DistributedConfig

    folder = save_model(tmp_path, "qwen3", vocab_size=64, intermediate_size=36)  # on rank 0
    dist.barrier()
    results = []
    for is_patched in (False, True):
        with patched(is_patched):
            config = DistributedConfig(tp_size=2, fsdp_size=2)
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                distributed_config=config,
                use_kernels=False,  # which come from the hub
            )
        assert shardwright.is_sharded(model) == is_patched
        ids = tokens_for(0, dist.get_rank() // 2, 64)
        loss = model.train()(ids, labels=ids, use_cache=False).loss
        loss.backward()
        assert model.model.layers[0].mlp.up_proj.weight.device_mesh.ndim == 2
        results.append([loss, *(parameter.grad for parameter in model.parameters())])
    for theirs, ours in zip(*results, strict=True):
        assert_close(ours, theirs)
    shardwright.checkpoint.save_pretrained(model, tmp_path / "saved")
    dist.barrier()
    saved, before = (load_file(each / "model.safetensors") for each in (tmp_path / "saved", folder))
    torch.testing.assert_close(saved, before)
