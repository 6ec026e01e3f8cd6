"""Finds a run's model, and has the native code check it before anything else is done."""

import hashlib
import json
from dataclasses import asdict, dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from shardwright.errors import InputError
from shardwright.fingerprint import fingerprint
from shardwright.hub import hub_revision, locate_model
from shardwright.train import lora as peft_files
from shardwright.train.assets import Assets
from shardwright.train.launch import Placement
from shardwright.train.lora import Lora, resolve_lora
from shardwright.train.ranks import run_ranks
from shardwright.train.settings import Settings, required

_DTYPES = {"fp32": "F32", "bf16": "BF16", "fp8": "BF16"}
# Tools rewrite these when they save a config again, and none affects the mathematics.
_INCIDENTAL_FIELDS = ("_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache")


@dataclass(frozen=True)
class Model:
    folder: Path
    assets: Assets
    has_weights: bool
    lora: Lora
    facts: dict[str, Any]
    """What the native code found: sizes, weight files and their dtype."""
    machine: dict[str, Any]
    source: dict[str, Any]
    """Its name, revision and hash, which checkpoints record."""

    def config_hash(self) -> str:
        config = {
            key: value for key, value in self.assets.config.items() if key not in _INCIDENTAL_FIELDS
        }
        return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()

    def for_job(self, settings: Settings, device: str) -> dict[str, Any]:
        weights = self.folder if self.has_weights else None
        job = _model_job(settings, self.assets, weights, self.lora)
        return job | self._on_gpu(settings) if device == "cuda" else job

    def _on_gpu(self, settings: Settings) -> dict[str, Any]:
        lacks_bf16 = self.machine["gpu_lacks_bf16"]
        if lacks_bf16 and settings.dtype in ("bf16", "fp8"):
            raise InputError(
                f"--dtype {settings.dtype} needs a GPU with bf16 (Ampere or newer), but this is "
                f"{self.machine['gpu_name']}: give --dtype fp32, or leave it out"
            )
        attention = (
            "measure" if settings.tune and settings.attention == "auto" else settings.attention
        )
        return {
            "dtype": _DTYPES.get(settings.dtype, "F32" if lacks_bf16 else "BF16"),
            "attention": attention,
            "flash3": _flash3_library() if attention in ("measure", "flash3") else None,
            # Those who ask for SHARP mean to shard across the switch.
            "replicas": settings.replicas or (None if settings.sharp == "off" else 1),
        }


def open_model(settings: Settings, scratch: Path) -> Model:
    """`scratch` is an empty folder that must last as long as the run."""
    name = required(settings.model, "model")
    lora = resolve_lora(settings)
    folder = locate_model(name, settings.revision, weights=not settings.from_scratch)
    assets = Assets(folder, scratch)
    if settings.rope_scaling:
        assets.set_rope_scaling(settings.rope_scaling)
    # A checkpoint of all weights needs none from the model.
    optional = settings.resume_from is not None and not lora.rank
    has_weights = not settings.from_scratch and (not optional or any(folder.glob("*.safetensors")))

    job = _model_job(settings, assets, folder if has_weights else None, lora)
    events = run_ranks({"task": "check", "model": job}, Placement())
    files = [Path(file) for file in events["model"]["weight_files"]]
    source = {
        "name": str(folder) if Path(name).expanduser().is_dir() else name,
        "revision": hub_revision(folder),
        "hash": fingerprint(files) if has_weights else None,
    }
    if lora.rank:
        assets.write(
            peft_files.CONFIG_NAME, lora.peft_config(str(source["name"]), source["revision"])
        )
    return Model(folder, assets, has_weights, lora, events["model"], events["machine"], source)


def check_length(model: Model, seq_len: int) -> None:
    if seq_len > model.facts.get("longest_sequence", seq_len):
        raise InputError(
            f"dynamic RoPE scaling is implemented only up to max_position_embeddings, "
            f"{model.facts['longest_sequence']}: lower --seq-len, or give a fixed --rope-scaling"
        )


def _flash3_library() -> str | None:
    """Found without an import, which would load torch into the command."""
    package = PathFinder.find_spec("flash_attn_3")
    module = package and PathFinder.find_spec("_C", package.submodule_search_locations)
    return module.origin if module else None


def _model_job(
    settings: Settings, assets: Assets, weights: Path | None, lora: Lora
) -> dict[str, Any]:
    return {
        "assets": str(assets.folder),
        "weights": weights and str(weights),
        "adapter": settings.adapter and str(settings.adapter),
        "lora": asdict(lora),
        "dtype": _DTYPES.get(settings.dtype, "F32"),
        "fp8": settings.dtype == "fp8",
        "attention": settings.attention,
        "state_dtype": _DTYPES[settings.state_dtype],
        "reduce": settings.reduce,
        "sub_modules_to_wrap": settings.sub_modules_to_wrap or [],
        "reduce_dtype": _DTYPES.get(settings.reduce_dtype),
        "tune": settings.tune,
        "flash3": None,
        "replicas": settings.replicas or 1,
        "context_parallel": settings.context_parallel,
    }
