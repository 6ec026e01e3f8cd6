"""The model that a checkpoint is imported as."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwright.errors import InputError


@dataclass(frozen=True)
class Target:
    config: Any  # transformers', with its defaults filled in
    shapes: dict[str, tuple[int, ...]]  # of each parameter that is stored
    aliases: dict[str, str]  # from a tied name to the stored one


def read_target(folder: Path) -> Target:
    """Asks transformers for the parameters of the model in `folder`. Allocates none."""
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # each config class checks its fields in its own way
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{folder / 'config.json'} describes no language model that transformers can build: "
            f"{reason}"
        ) from error
    stored = {parameter: name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return Target(
        config,
        shapes={name: tuple(parameter.shape) for parameter, name in stored.items()},
        aliases={name: stored[parameter] for name, parameter in every if stored[parameter] != name},
    )
