"""`shardwright doctor`: what is installed, and whether ranks can talk to each other."""

import os
import platform
from dataclasses import replace
from importlib.metadata import version

import shardwright
from shardwright._native import native_dir
from shardwright.train.launch import Placement, count_gpus, place
from shardwright.train.ranks import run_ranks
from shardwright.train.settings import Settings


def doctor(settings: Settings) -> None:
    machine = run_ranks({"task": "check"}, Placement())["machine"]
    facts = {
        "shardwright": shardwright.__version__,
        "python": platform.python_version(),
        "torch": version("torch"),
        "transformers": version("transformers"),
        "CMake prefix": native_dir(),
        "CPU cores": len(os.sched_getaffinity(0)),
        "GPUs": _describe_gpus(count_gpus(machine)),
        "back ends": f"gloo, {machine['gpu_backend'] or 'no nccl (built without CUDA)'}",
    }
    for name, value in facts.items():
        print(f"{name:<18}{value}", flush=True)

    placement = place(settings, machine)
    if settings.nproc is None and placement.device == "cpu" and placement.outer_ranks is None:
        placement = replace(placement, nproc=2)
    report = run_ranks({"task": "doctor"}, placement)["doctor"]
    print(f"\ncollectives on {report['ranks']} {placement.device} rank(s)")
    for test in report["collectives"]:
        print(f"{test['name']:<18}ok  {test['bytes'] >> 20} MiB in {test['seconds'] * 1e3:.1f} ms")


def _describe_gpus(count: int) -> str:
    if count == 0:
        return "none"
    import torch

    return ", ".join(torch.cuda.get_device_name(index) for index in range(count))
