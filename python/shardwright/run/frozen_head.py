"""Warns of special tokens that LoRA cannot teach, since the frozen head can't single them out.

A token that pretraining never saw keeps almost the same row of the head as all others like it.
Whatever the adapters make of the hidden state, those tokens then get almost the same logit.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwright.data import TokenFile
from shardwright.data.tokenizer import added_tokens
from shardwright.session.source import Model

# Of a row's mean length. SmolLM2-135M's <|im_end|> lies 1.5% from others, and its Instruct
# version's 14%; an ordinary token's, over 70%.
_ALIKE = 0.05
_ROWS_OF_DATA = 2000
_CHUNK_ELEMENTS = 1 << 22
_TOKENS_NAMED = 5
_HEAD_NAMES = ("lm_head.weight", "model.embed_tokens.weight")  # a tied head has either
_STORED = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}

Rows = NDArray[np.float32]


def frozen_head_warning(model: Model, data: TokenFile) -> str | None:
    lora = model.lora
    trains_head = any(name.endswith("lm_head") for name in (*lora.targets, *lora.train_modules))
    if not (lora.rank and model.has_weights) or trains_head:
        return None
    from shardwright.data.inspection import first_targets  # loads torch

    names = added_tokens(model.tokens.folder())
    trained = {*lora.new_tokens, *(token for _, each in lora.trained_tokens for token in each)}
    eos = model.assets.config.get("eos_token_id")
    special = {*names, *(eos if isinstance(eos, list) else [eos])}
    tokens = sorted(({*data.stop_ids} | (first_targets(data, _ROWS_OF_DATA) & special)) - trained)
    head = _Head.among([Path(file) for file in model.facts["weight_files"]])
    tokens = [token for token in tokens if head and token < head.shape[0]]
    if not tokens or head is None:
        return None
    twins = {token: n for token, n in zip(tokens, _count_twins(head, tokens), strict=True) if n}
    if not twins:
        return None
    first = sorted(twins, key=lambda token: token not in data.stop_ids)[:_TOKENS_NAMED]
    named = ", ".join(
        f"{names.get(token, f'token {token}')} from {twins[token]:,} other(s)" for token in first
    )
    return (
        f"LoRA leaves the head frozen, and this model's head can hardly tell {named}: their rows "
        f"are within {_ALIKE:.0%}, as those of tokens that were never trained are. The model may "
        "never learn to write such a token, nor to stop at it. Name it in --add-tokens to train "
        "its row, give --lora-rank 0 to train all weights, or start from the instruction-tuned "
        "model."
    )


@dataclass(frozen=True)
class _Head:
    """Read here, since safetensors gives bf16 only through torch, which the command never loads."""

    path: Path
    start: int
    dtype: str
    shape: tuple[int, int]

    @staticmethod
    def among(files: list[Path]) -> "_Head | None":
        """The ranks have checked these files."""
        found = {}
        for path in files:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                for name in header.keys() & _HEAD_NAMES:
                    entry = header[name]
                    start = file.tell() + entry["data_offsets"][0]
                    found[name] = _Head(path, start, entry["dtype"], tuple(entry["shape"]))
        head = next((found[name] for name in _HEAD_NAMES if name in found), None)
        return head if head and head.dtype in _STORED else None

    def rows(self, first: int, count: int) -> Rows:
        stored, width = np.dtype(_STORED[self.dtype]), self.shape[1]
        offset = self.start + first * width * stored.itemsize
        values = np.fromfile(self.path, stored, count * width, offset=offset).reshape(count, width)
        if self.dtype == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)

    def chunks(self) -> Iterator[Rows]:
        height, width = self.shape
        step = max(1, _CHUNK_ELEMENTS // width)
        return (self.rows(first, min(step, height - first)) for first in range(0, height, step))


def _count_twins(head: _Head, tokens: list[int]) -> list[int]:
    """For each token, how many other rows are alike."""
    own = np.concatenate([head.rows(token, 1) for token in tokens])
    own_squares = np.square(own).sum(axis=1)
    mean_length = sum(np.linalg.norm(rows, axis=1).sum() for rows in head.chunks()) / head.shape[0]
    counts = np.zeros(len(tokens), np.int64)
    for rows in head.chunks():
        squares = np.square(rows).sum(axis=1)[:, None] + own_squares - 2 * rows @ own.T
        counts += (squares <= (_ALIKE * mean_length) ** 2).sum(axis=0)
    return [max(0, int(count) - 1) for count in counts]
