"""Finds a run's model, and has the native code check it before anything else is done."""

import hashlib
import json
from dataclasses import asdict, dataclass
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
        return _model_job(settings, self.assets, weights, self.lora, device)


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

    job = _model_job(settings, assets, folder if has_weights else None, lora, "cpu")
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


def _model_job(
    settings: Settings, assets: Assets, weights: Path | None, lora: Lora, device: str
) -> dict[str, Any]:
    return {
        "assets": str(assets.folder),
        "weights": weights and str(weights),
        "adapter": settings.adapter and str(settings.adapter),
        "lora": asdict(lora),
        "dtype": _DTYPES.get(settings.dtype, "BF16" if device == "cuda" else "F32"),
        "fp8": settings.dtype == "fp8",
        "attention": settings.attention,
        "state_dtype": _DTYPES[settings.state_dtype],
        "reduce": settings.reduce,
        "sub_modules_to_wrap": settings.sub_modules_to_wrap or [],
        "replicas": settings.replicas,
        "context_parallel": settings.context_parallel,
    }
