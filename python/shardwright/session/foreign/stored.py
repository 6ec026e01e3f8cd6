"""A transformers model's weights in their files, where names and shapes may be older ones."""

import copy
import functools
import math
from collections import Counter
from pathlib import Path

import torch
from transformers.core_model_loading import revert_weight_conversion

from shardwright._extension import native
from shardwright.base.hub import weight_files
from shardwright.base.json_files import read_object
from shardwright.base.stored_tensors import tensors_in
from shardwright.errors import InputError
from shardwright.session.foreign import anatomy
from shardwright.session.foreign.blueprint import Blueprint, Skeleton, explaining


class Stored:
    def __init__(self, blueprint: Blueprint, folder: Path) -> None:
        self._blueprint, self._folder = blueprint, folder
        self.files = weight_files(folder)
        if missing := [file.name for file in self.files if not file.is_file()]:
            raise InputError(
                f"{folder} has no {missing[0]}: give a model with safetensors weights, or "
                "--from-scratch"
            )
        self._tensors = {tensor.name: tensor for file in self.files for tensor in tensors_in(file)}
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self._tensors.values():
            sizes[tensor.dtype] += math.prod(tensor.shape) * tensor.dtype.is_floating_point
        self.dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)

    def load(self) -> dict[str, torch.Tensor]:
        """By their names in the model. In the files' own dtype, transformers only maps them."""
        stored_config = read_object(self._folder / "config.json")
        config = copy.deepcopy(self._blueprint.config)
        text = config.get_text_config(decoder=True)
        if size := (stored_config.get("text_config") or stored_config).get("vocab_size"):
            text.vocab_size = size  # before --add-tokens
        with explaining(f"load the weights in {self._folder}"):
            model, report = self._blueprint.model_class.from_pretrained(
                self._folder,
                config=config,
                dtype=self.dtype,
                use_safetensors=True,
                use_kernels=False,  # this copy never runs, so nothing need come from the hub
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that the report names them
            )
        if "text_config" in stored_config:
            report["unexpected_keys"] = ()  # of the parts that see or hear
        for kind, fault in {
            "missing_keys": "lacks {}",
            "mismatched_keys": "has another shape for {}",
            "unexpected_keys": "holds {}, for which the model has no place",
        }.items():
            if names := [key if isinstance(key, str) else key[0] for key in report[kind]]:
                raise InputError(
                    f"{self._folder} {fault.format(min(names))}: give the config.json that belongs "
                    "to these weights"
                )
        loaded = {name: self._unrounded(name, value) for name, value in model.state_dict().items()}
        for blank, (first, *tied) in anatomy.weights_of(self._blueprint.build(self.dtype)):
            if differing := [name for name in tied if not torch.equal(loaded[name], loaded[first])]:
                raise InputError(
                    f"config.json ties {differing[0]} to {first}, but the files differ: set "
                    "tie_word_embeddings to false"
                )
            if blank.shape != (old := loaded[first]).shape:  # new tokens start as the mean row
                mean = old.mean(0, dtype=torch.float64).to(old.dtype)
                grown = torch.cat([old, mean.expand(len(blank) - len(old), *mean.shape)])
                loaded |= dict.fromkeys((first, *tied), grown)
        return loaded

    def _unrounded(self, name: str, loaded: torch.Tensor) -> torch.Tensor:
        """A few tensors may be stored wider than the rest."""
        stored = self._tensors.get(name)
        if stored is None or stored.dtype.itemsize <= loaded.dtype.itemsize:
            return loaded
        wide = stored.read()
        return wide if torch.equal(wide.to(loaded.dtype), loaded) else loaded


def as_stored(model: Skeleton, weights: list["native.LazyTensor"]) -> list["native.LazyTensor"]:
    """As `save_pretrained` would name and cut them. One layer is converted at a time."""
    by_name = {weight.name: weight for weight in weights}

    @functools.lru_cache(maxsize=1)
    def convert(names: tuple[str, ...]) -> dict[str, torch.Tensor]:
        whole = {name: by_name[name].read().to(by_name[name].dtype) for name in names}
        return dict(revert_weight_conversion(model, whole))

    def read(names: tuple[str, ...], name: str) -> torch.Tensor:
        return convert(names)[name]

    stored = []
    for names in anatomy.by_layer(model, list(by_name)).values():
        blanks = {
            name: torch.empty(by_name[name].shape, dtype=by_name[name].dtype, device="meta")
            for name in names
        }
        sources = {id(blank): name for name, blank in blanks.items()}
        results = revert_weight_conversion(model, dict(blanks))
        renamed = {id(result) for result in results.values()}
        converted = tuple(name for key, name in sources.items() if key not in renamed)
        for name, result in results.items():
            source = sources.get(id(result))
            reader = by_name[source].read if source else functools.partial(read, converted, name)
            stored.append(native.LazyTensor(name, result.dtype, list(result.shape), reader))
    return stored
