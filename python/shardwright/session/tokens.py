"""--add-tokens: the model's tokenizer with more special tokens."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from shardwright.base.cache import default_cache_dir
from shardwright.base.hub import read_assets, write_asset
from shardwright.base.tokenizer import added_tokens, load_tokenizer, tokenizer_files
from shardwright.errors import InputError


@dataclass(frozen=True)
class Tokens:
    model_dir: Path
    trusts_code: bool
    added: tuple[str, ...] = ()

    def folder(self) -> Path:
        """Has the tokenizer and the model's other small files. It is made again if it was lost."""
        if not self.added:
            return self.model_dir
        folder = default_cache_dir() / "tokenizers" / self._key
        if not folder.exists():
            self._make(folder)
        return folder

    def ids(self, texts: Sequence[str] = ()) -> list[int]:
        """A token that the tokenizer has already keeps its id."""
        by_text = {text: index for index, text in added_tokens(self.folder()).items()}
        return [by_text[text] for text in texts or self.added]

    @cached_property
    def _key(self) -> str:
        files = read_assets(self.model_dir, self.trusts_code)
        content = {name: hashlib.sha256(text).hexdigest() for name, text in files.items()}
        return hashlib.sha256(json.dumps([content, self.added]).encode()).hexdigest()[:32]

    def _make(self, folder: Path) -> None:
        if not tokenizer_files(self.model_dir):
            raise InputError(
                f"--add-tokens needs a tokenizer: copy the model's to {self.model_dir}"
            )
        tokenizer = load_tokenizer(self.model_dir, self.trusts_code)
        tokenizer.add_tokens(list(self.added), special_tokens=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            for name, text in read_assets(self.model_dir, self.trusts_code).items():
                write_asset(draft, name, text)
            tokenizer.save_pretrained(draft)
            with suppress(OSError):  # another rank or host was first
                draft.rename(folder)


def tokens_for(
    model_dir: Path, trusts_code: bool, given: list[str], adapter: Path | None
) -> Tokens:
    """An adapter brings the tokens that its own tokenizer has beyond the model's."""
    theirs = added_tokens(adapter) if adapter else {}
    if not theirs:
        return Tokens(model_dir, trusts_code, tuple(dict.fromkeys(given)))
    if extra := [text for text in given if text not in theirs.values()]:
        raise InputError(
            f"--adapter has no token {extra[0]!r}, and cannot learn one: merge it with "
            "`shardwright checkpoint export` or PEFT, and give the result as --model"
        )
    known = added_tokens(model_dir)
    new = {index: theirs[index] for index in sorted(theirs.keys() - known.keys())}
    tokens = Tokens(model_dir, trusts_code, tuple(new.values()) if known else ())
    if tokens.added and tokens.ids() != list(new):
        raise InputError(
            "the tokenizer of --adapter is not that of --model with tokens added: give the model "
            "that the adapter was trained on"
        )
    return tokens
