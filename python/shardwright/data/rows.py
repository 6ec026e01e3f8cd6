"""Recognises a record's kind and checks its fields. Every kind becomes a Chat, Text or Ids."""

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from shardwright.data.place import quote
from shardwright.errors import InputError

Message = dict[str, Any]
Fields = dict[str, Any]
T = TypeVar("T")

_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_MASK_KEYS = ("attention_mask", "completion_mask", "assistant_masks", "loss_mask")
_TYPE_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None
    template_arguments: Fields
    prompt_messages: int = 0
    """How many leading messages are context only."""


@dataclass(frozen=True)
class Text:
    text: str
    prompt_length: int | None = None
    """The characters before the completion. None for a document."""


@dataclass(frozen=True)
class Ids:
    input_ids: list[int]
    labels: list[int] | None


Row = Chat | Text | Ids


def parse_row(record: object) -> Row:
    if not isinstance(record, dict):
        raise InputError(
            f"a row must be a JSON object, not {quote(record)}. "
            'Write one object on each line, such as {"messages": [...]} or {"text": "..."}.'
        )
    fields = _without_nulls(record)
    if "input_ids" in fields:
        return _ids(fields)
    for key in ("messages", "conversations"):
        if key in fields:
            return _chat(fields, _messages(fields, key))
    if "prompt" in fields and "completion" in fields:
        return _prompt_and_completion(fields)
    if "instruction" in fields and "output" in fields:
        return _alpaca(fields)
    if "text" in fields:
        return Text(_field(fields, "text", str))
    raise InputError(
        f"unknown kind of row, with the keys {quote(list(fields))} (null values aside). A row "
        'needs "messages", "conversations", "prompt" and "completion", "instruction" and '
        '"output", "text", or "input_ids".'
    )


def _without_nulls(fields: Fields) -> Fields:
    """Tables that are saved as JSON give every row every key, with null for the absent ones."""
    return {key: value for key, value in fields.items() if value is not None}


def _field(fields: Fields, key: str, kind: type[T], default: T | None = None) -> T:
    value = fields.get(key, default)
    if value is None:
        raise InputError(f'"{key}" is missing from {quote(fields)}. Give {_TYPE_NAMES[kind]}.')
    if not isinstance(value, kind):
        raise InputError(f'"{key}" must be {_TYPE_NAMES[kind]}, not {quote(value)}.')
    return value


def _ids(fields: Fields) -> Ids:
    input_ids = _integers(fields, "input_ids")
    if "labels" not in fields:
        _refuse_masks(fields)
        return Ids(input_ids, None)
    labels = _integers(fields, "labels")
    if len(labels) != len(input_ids):
        raise InputError(
            f'{len(input_ids)} "input_ids" but {len(labels)} "labels". '
            "Give one label for each id, unshifted, with -100 for no target."
        )
    return Ids(input_ids, labels)


def _refuse_masks(fields: Fields) -> None:
    for key in _MASK_KEYS:
        if isinstance(fields.get(key), list) and 0 in fields[key]:
            raise InputError(
                f'"{key}" masks some tokens, but only "labels" decides the targets. '
                'Add "labels" with -100 at the masked tokens, and leave padding out.'
            )


def _integers(fields: Fields, key: str) -> list[int]:
    values = _field(fields, key, list)
    if not set(map(type, values)) <= {int}:
        wrong = next(value for value in values if type(value) is not int)
        raise InputError(f'"{key}" holds {quote(wrong)}. It must be a flat list of integers.')
    return values


def _prompt_and_completion(fields: Fields) -> Row:
    if not isinstance(fields["prompt"], list):
        prompt = _field(fields, "prompt", str)
        return Text(prompt + _field(fields, "completion", str), len(prompt))
    return _chat(fields, _messages(fields, "completion"), context=_messages(fields, "prompt"))


def _alpaca(fields: Fields) -> Chat:
    parts = (_field(fields, "instruction", str), _field(fields, "input", str, ""))
    question = "\n\n".join(part for part in parts if part)
    messages = []
    for pair in [*_field(fields, "history", list, []), [question, _field(fields, "output", str)]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f'"history" holds {quote(pair)}. Give [question, answer] pairs.')
        messages.append(_message({"role": "user", "content": pair[0]}))
        messages.append(_message({"role": "assistant", "content": pair[1]}))
    return _chat(fields, messages)


def _chat(fields: Fields, messages: list[Message], context: list[Message] | None = None) -> Chat:
    context = context or []
    system = _field(fields, "system", str, "")
    if system and not any(message["role"] == "system" for message in context + messages):
        context = [{"role": "system", "content": system}, *context]
    arguments = _field(fields, "chat_template_kwargs", dict, {})
    return Chat(context + messages, _tools(fields), arguments, len(context))


def _tools(fields: Fields) -> list[Any] | None:
    tools = fields.get("tools")
    if isinstance(tools, str):
        try:
            tools = json.loads(tools) if tools else None
        except ValueError:
            raise InputError(f'"tools" must be a list of schemas, not {quote(tools)}.') from None
    return None if tools is None else _field({"tools": tools}, "tools", list)


def _messages(fields: Fields, key: str) -> list[Message]:
    return [_message(message) for message in _field(fields, key, list)]


def _message(record: object) -> Message:
    if not isinstance(record, dict):
        raise InputError(f'a message must be {{"role": ..., "content": ...}}, not {quote(record)}.')
    message = _without_nulls(record)
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    role = _field(message, "role", str).strip().lower()
    message["role"] = _ROLE_ALIASES.get(role, role)
    if message.get("tool_calls"):
        message.setdefault("content", "")
    # Templates serialise a tool's structured reply; any other value they would print as Python.
    if message["role"] != "tool" or "content" not in message:
        _field(message, "content", str)
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f'a message\'s "weight" is {quote(message["weight"])}. Give 0 or 1.')
    return message
