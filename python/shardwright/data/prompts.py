"""--sample-prompts: the prompts that a run answers, as tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from shardwright.base.tokenizer import Tokenizer, load_tokenizer, tokenizer_files
from shardwright.data.columns import Columns
from shardwright.data.fields import normal_name
from shardwright.data.messages import looks_like_messages, parse_messages
from shardwright.data.options import DataOptions
from shardwright.data.readers import read_records
from shardwright.data.rows import Chat
from shardwright.data.template import Template, choose_template
from shardwright.data.tokenizer import read_template
from shardwright.errors import InputError

_KEYS = ("input_ids", "messages", "conversations", "prompt", "question", "instruction", "text")
_MOST = 256


class _PromptColumns(Columns):
    how_to_name = f"Name the prompts' column one of {', '.join(_KEYS)}."

    def is_header(self, names: Iterable[str]) -> bool:
        return any(normal_name(name) in _KEYS for name in names)


@dataclass(frozen=True)
class Prompts:
    texts: list[str]
    """As a person would read them: of a chat, the last message."""
    ids: list[list[int]]
    tokenizer: Tokenizer | None

    def decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))


def read_prompts(path: Path, options: DataOptions, as_chat: bool) -> Prompts:
    """A text file has one on each line. With `as_chat`, a plain text is a user's message."""
    has_tokenizer = tokenizer_files(options.model_dir)
    tokenizer = (
        load_tokenizer(options.model_dir, options.trust_remote_code) if has_tokenizer else None
    )
    prompts = Prompts([], [], tokenizer)
    by_line = replace(options, text_rows="line", columns=None)
    for place, record in read_records(path, by_line, _PromptColumns(None), lambda _size: None):
        with place.blamed():
            if len(prompts.ids) == _MOST:
                raise InputError(f"--sample-prompts takes at most {_MOST}: give a shorter file.")
            text, ids = _encode(_prompt_in(record), prompts, options, as_chat)
            if not 0 < len(ids) < options.max_length:
                raise InputError(
                    f"this prompt has {len(ids)} tokens: give from 1 to {options.max_length - 1}."
                )
            if not all(type(token) is int and 0 <= token < options.vocab_size for token in ids):
                raise InputError(f"a token is no id below the model's {options.vocab_size}.")
        prompts.texts.append(text)
        prompts.ids.append(ids)
    if not prompts.ids:
        raise InputError(f"--sample-prompts {path} holds no prompt: write one on each line.")
    return prompts


def _prompt_in(record: object) -> Any:
    if not isinstance(record, dict):
        return record
    fields = {normal_name(key): value for key, value in record.items() if value is not None}
    key = next((key for key in _KEYS if key in fields), None)
    if key is None:
        raise InputError(f"this row has no prompt: name it one of {', '.join(_KEYS)}.")
    if key == "instruction" and fields.get("input"):
        return f"{fields[key]}\n\n{fields['input']}"
    return parse_messages(fields, key) if key in ("messages", "conversations") else fields[key]


def _encode(
    prompt: Any, prompts: Prompts, options: DataOptions, as_chat: bool
) -> tuple[str, list[int]]:
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        is_known = all(0 <= token < options.vocab_size for token in prompt)
        return prompts.decode(prompt) if is_known else "", prompt
    tokenizer = prompts.tokenizer or load_tokenizer(options.model_dir)  # which says that it lacks
    if looks_like_messages(prompt):
        messages = parse_messages({"messages": prompt}, "messages")
    elif not isinstance(prompt, str):
        raise InputError("a prompt is a text, a list of messages or a list of token ids.")
    elif not prompt.strip():
        raise InputError("this prompt is blank: fill it in, or take its row out.")
    elif not as_chat:
        return prompt, tokenizer.encode(prompt)
    else:
        messages = [{"role": "user", "content": prompt}]
    while messages and messages[-1]["role"] == "assistant":  # a row of training data
        messages.pop()
    today = date.fromisoformat(options.template_date)
    chat = Chat(messages, None, {"strftime_now": today.strftime})
    template = Template(
        tokenizer, choose_template(tokenizer, read_template(options.chat_template), chat)
    )
    text = template.render(template.with_known_roles(chat), generation_prompt=True)
    return str(messages[-1].get("content") or ""), tokenizer.encode(text, add_special_tokens=False)
