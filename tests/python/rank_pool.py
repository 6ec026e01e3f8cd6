"""Runs a test's body on real ranks, which are started once and then sent one case after another."""

import datetime
import faulthandler
import gc
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import traceback

import pytest
import torch
import torch.distributed as dist

# megatron-core 0.16 looks this name up as it is imported, and torch 2.16 has removed it.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

DEVICE = os.environ.get("SHARDWRIGHT_TEST_DEVICE", "cpu")
ON_STAND_IN = "STAND_IN_FOLDER" in os.environ
QUICK_FILES = (
    "gradients",
    "interface",
    "optim",
    "state",
    "placements",
    "extensions",
    "test_session",
    "test_session_policy",
)
DEADLINE_S = 300
# Imported once, in the process that CPU ranks are forked from.
PRELOADED = [
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "peft",
    *(f"trl.trainer.{method}_trainer" for method in ("sft", "dpo", "grpo")),
    "pytest",
]

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs SHARDWRIGHT_TEST_DEVICE=cuda")


def on_ranks(*counts, slow=(), spoils=False):
    """Makes a test that runs the function on every rank, once for each count of ranks.

    The counts in `slow` get that mark. With `spoils`, the case leaves its processes unfit for
    another.
    """

    def decorate(body):
        def test(pools, ranks, **arguments):
            pools.run(ranks, (body.__module__, body.__name__, arguments), spoils)

        test.body = body
        test.__signature__ = inspect.Signature(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
            for name in ("pools", "ranks", *inspect.signature(body).parameters)
        )
        is_quick = body.__module__.removeprefix("test_dropin_") in QUICK_FILES
        on_two = [pytest.mark.quick] * is_quick
        cases = [
            pytest.param(n, marks=on_two if n == 2 else pytest.mark.other_ranks) for n in counts
        ]
        cases += [pytest.param(n, marks=[pytest.mark.slow, pytest.mark.other_ranks]) for n in slow]
        return pytest.mark.gpu(pytest.mark.parametrize("ranks", cases)(test))

    return decorate


def process_context():
    context = multiprocessing.get_context("forkserver" if DEVICE == "cpu" else "spawn")
    context.set_forkserver_preload(PRELOADED)
    return context


class Pools:
    def __init__(self, tmp_path_factory):
        self._tmp_path_factory = tmp_path_factory
        self._pools = {}
        self._context = process_context()

    def run(self, ranks, case, spoils):
        if DEVICE == "cuda" and not torch.cuda.is_available():
            pytest.skip("SHARDWRIGHT_TEST_DEVICE is cuda, but there is no GPU")
        if ranks not in self._pools:
            self._pools[ranks] = self._start(ranks)
        failure = "interrupted"
        try:
            failure = _run_on(self._pools[ranks], case)
        finally:
            if failure or spoils:
                self._stop(ranks)
        if failure:
            pytest.fail(failure, pytrace=False)

    def close(self):
        """Also checks that a rank that has trained exits cleanly."""
        processes = []
        for pool in self._pools.values():
            for process, pipe in pool:
                pipe.send(None)
                processes.append(process)
        for process in processes:
            process.join(60)
        codes = [process.exitcode for process in processes]
        for ranks in list(self._pools):
            self._stop(ranks)
        assert set(codes) <= {0}, codes

    def _start(self, ranks):
        store = self._tmp_path_factory.mktemp("ranks") / "store"
        pool = []
        for rank in range(ranks):
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(rank, ranks, store, theirs))
            process.start()
            theirs.close()
            pool.append((process, ours))
        return pool

    def _stop(self, ranks):
        for process, _ in self._pools.pop(ranks):
            process.kill()
            process.join()


def _run_on(pool, case):
    """The first failure, or None."""
    waiting = {pipe: rank for rank, (_, pipe) in enumerate(pool)}
    for pipe in waiting:
        pipe.send(case)
    while waiting:
        ready = multiprocessing.connection.wait(list(waiting), DEADLINE_S)
        if not ready:
            return f"ranks {sorted(waiting.values())} hang"
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                failure = pipe.recv()
            except (EOFError, ConnectionError):
                failure = "the process died"
            if failure:
                return f"rank {rank}: {failure}"
    return None


def _serve(rank, ranks, store, pipe):
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(ranks),
        LOCAL_RANK=str(rank if DEVICE == "cpu" else 0),  # accelerate takes it for a GPU
        LOCAL_WORLD_SIZE=str(ranks),
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        NCCL_HOSTID=f"rank{rank}",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
    )
    faulthandler.enable()
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group(
        "gloo" if DEVICE == "cpu" else "cpu:gloo,cuda:nccl",
        init_method=f"file://{store}",
        rank=rank,
        world_size=ranks,
        timeout=datetime.timedelta(seconds=DEADLINE_S),
    )
    gc.freeze()  # a collection would copy every page that the fork shares
    gc.set_threshold(100_000)  # as conftest.py does
    while case := pipe.recv():
        module, name, arguments = case
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name).body(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
    dist.destroy_process_group()
