"""Finds and loads a model's tokenizer, and a chat template given in its place."""

from pathlib import Path
from typing import Any

from shardwright.data.place import quote
from shardwright.errors import InputError

Tokenizer = Any  # a transformers tokenizer, which is slow to import

_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*", "tekken.json")
_SETTINGS = (
    "tokenizer*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "config.json",  # may choose the tokenizer's class
)


def tokenizer_files(model_dir: Path) -> list[Path]:
    """Every file that can change the tokens. Empty if the folder has no tokenizer."""
    vocabularies = _matching(model_dir, _VOCABULARIES)
    return sorted(vocabularies | _matching(model_dir, _SETTINGS)) if vocabularies else []


def load_tokenizer(model_dir: Path) -> Tokenizer:
    # Given only a config.json, transformers would make up an empty tokenizer.
    if not tokenizer_files(model_dir):
        raise InputError(
            f"this row holds text, but {model_dir} has no tokenizer. Copy the model's "
            'tokenizer.json and tokenizer_config.json there, or give rows of "input_ids".'
        )
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(
            f"cannot load the tokenizer in {model_dir} ({type(error).__name__}: {error}). "
            "Download or copy its files again."
        ) from None
    if not getattr(tokenizer, "is_fast", False):
        raise InputError(
            f"the tokenizer in {model_dir} cannot say where its tokens lie in the text. "
            'Give it a tokenizer.json, or give rows of "input_ids".'
        )
    return tokenizer


def read_template(path_or_text: str | None) -> str | None:
    if path_or_text is None or "{{" in path_or_text or "{%" in path_or_text:
        return path_or_text
    try:
        return Path(path_or_text).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
        raise InputError(
            f"--chat-template {quote(path_or_text)}: {cause}. "
            "Give the path of a Jinja file, or the template's text."
        ) from None


def _matching(folder: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
