"""Renders chats with transformers, and turns its failures into errors for the user."""

import re
from typing import Any

from shardwright.data.place import quote
from shardwright.data.rows import Chat
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import InputError

Span = tuple[int, int]  # characters from the first up to, but not including, the second

_GENERATION_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_USUAL_ROLES = ("system", "user", "assistant", "tool")


class Template:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self.has_markers = _GENERATION_MARKER.search(source) is not None

    def render(self, chat: Chat, *, generation_prompt: bool = False) -> str:
        return str(self._apply(chat, tokenize=False, add_generation_prompt=generation_prompt))

    def token_ids(self, chat: Chat) -> list[int]:
        return list(self._apply(chat, tokenize=True, return_dict=False))

    def marked_spans(self, chat: Chat) -> list[Span]:
        """What `{% generation %}` blocks enclose in the rendering."""
        from transformers.utils.chat_template_utils import render_jinja_template

        _, spans = render_jinja_template(
            conversations=[chat.messages],
            tools=chat.tools,
            chat_template=self._source,
            return_assistant_tokens_mask=True,
            **{**self._tokenizer.special_tokens_map, **chat.template_arguments},
        )
        return list(spans[0])

    def check_roles(self, chat: Chat) -> None:
        """A misspelt role would be skipped or rendered, and in either case never learnt."""
        for message in chat.messages:
            role = message["role"]
            if role not in _USUAL_ROLES and not self._names(role):
                raise InputError(
                    f"unknown role {quote(role)}. Use {', '.join(_USUAL_ROLES)}, "
                    "or a role that the chat template names."
                )

    def _names(self, role: str) -> bool:
        return f"'{role}'" in self._source or f'"{role}"' in self._source

    def _apply(self, chat: Chat, **options: bool) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                chat_template=self._source,
                **options,
                **chat.template_arguments,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"the chat template failed ({type(error).__name__}: {error}). "
                "Mend the row, or give another template with --chat-template."
            ) from None


def choose_template(tokenizer: Tokenizer, override: str | None, chat: Chat) -> str:
    try:
        return str(tokenizer.get_chat_template(override, chat.tools))
    except ValueError:
        raise InputError(
            f"this row is a chat, but the tokenizer in {tokenizer.name_or_path} has no chat "
            "template. Give one with --chat-template, use the model's instruction-tuned "
            'version, or write rows of "prompt" and "completion" strings.'
        ) from None
