"""Renders a chat and decides which of its characters are targets."""

import json
from datetime import date
from functools import lru_cache

from shardwright.data.clock import reads_the_clock, with_fixed_date
from shardwright.data.options import DataOptions
from shardwright.data.progress import warn
from shardwright.data.rows import Chat
from shardwright.data.template import Span, Template, choose_template
from shardwright.data.tokenizer import Tokenizer
from shardwright.data.turns import Delimiters, Prober, UnsureError, find_turns
from shardwright.errors import InputError


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, template: str | None, options: DataOptions) -> None:
        self.stop_ids: set[int] = set()
        """The tokens that end an assistant's turn, for the chats seen so far."""
        self._tokenizer = tokenizer
        self._override = template
        self._train_on = options.train_on
        self._today = date.fromisoformat(options.template_date)
        added = tokenizer.added_tokens_decoder
        self._special_tokens = {t.content: i for i, t in added.items() if t.special}
        self._templates: dict[str, Template] = {}
        self._delimiters = lru_cache(maxsize=64)(self._learn_delimiters)

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text of the whole chat, and the spans of it that are targets."""
        if not chat.messages:
            return "", []
        template = self._template_for(chat)
        chat = template.with_known_roles(chat)
        text = template.render(chat)
        self._check_plain_tokenization(template, chat, text)
        self._warn_of_lost_prompts(chat, text)
        try:
            turns = self._targets_of_each_turn(template, chat, text)
        except UnsureError as reason:
            if self._train_on != "all":
                raise InputError(
                    "cannot tell which tokens are the assistant's under this chat template: "
                    f"{reason}. Give a --chat-template with each assistant turn between "
                    "{% generation %} and {% endgeneration %}, or use --train-on all."
                ) from None
        if self._train_on == "all":
            return text, [(0, len(text))]
        return text, self._choose(chat, turns)

    def _template_for(self, chat: Chat) -> Template:
        source = choose_template(self._tokenizer, self._override, chat)
        if source not in self._templates:
            self._templates[source] = Template(
                self._tokenizer, with_fixed_date(source, self._today)
            )
            if reads_the_clock(source):
                warn(
                    f"the chat template asks for today's date, and is told {self._today} so that "
                    "the tokens never change. --template-date gives another."
                )
        return self._templates[source]

    def _check_plain_tokenization(self, template: Template, chat: Chat, text: str) -> None:
        """With this setting, transformers' ids for a chat may differ from those of its text."""
        if not getattr(self._tokenizer, "sanitize_control_tokens", False):
            return
        plain = self._tokenizer(text, add_special_tokens=False, sanitize_control_tokens=False)
        if plain["input_ids"] != template.token_ids(chat):
            raise InputError(
                "a message quotes a special token, which this tokenizer is set to escape "
                '(sanitize_control_tokens). Remove the token, or give the row as "input_ids".'
            )

    def _warn_of_lost_prompts(self, chat: Chat, text: str) -> None:
        """Some of Mistral's templates drop the system prompt of a chat that ends in an answer."""
        for message in chat.messages:
            if message["role"] in ("system", "user") and message["content"].strip() not in text:
                self._warn(f"leaves out or rewrites a {message['role']} message")

    def _warn(self, fault: str) -> None:
        warn(f"the chat template {fault}. --chat-template gives another.")

    def _targets_of_each_turn(self, template: Template, chat: Chat, text: str) -> list[list[Span]]:
        arguments = json.dumps(chat.template_arguments)
        tools = any(m["role"] == "tool" or m.get("tool_calls") for m in chat.messages)
        try:
            delimiters = self._delimiters(template, arguments, tools)
            turns = find_turns(template, delimiters, chat, text)
        except UnsureError:
            if not template.has_markers:
                raise
            return self._marked_turns(template, chat, text)
        if not template.has_markers:
            return [[turn] for turn in turns]
        marked = template.marked_spans(chat)
        return [_marked_parts(turn, marked, text, delimiters) for turn in turns]

    def _learn_delimiters(self, template: Template, arguments: str, tools: bool) -> Delimiters:
        prober = Prober(template, self._special_tokens, json.loads(arguments))
        delimiters = prober.learn(tools=tools)
        self.stop_ids.update(self._special_tokens[end] for end in delimiters.ends)
        if delimiters.drops_tool_calls:
            self._warn('does not render "tool_calls", so none are learnt')
        return delimiters

    def _marked_turns(self, template: Template, chat: Chat, text: str) -> list[list[Span]]:
        """The markers' word alone, for a template whose turns we cannot find ourselves."""
        spans = template.marked_spans(chat)
        expected = sum(message["role"] == "assistant" for message in chat.messages)
        if len(spans) != expected:
            raise UnsureError(f"it marks {len(spans)} block(s) for {expected} assistant message(s)")
        for start, end in spans:
            turn = text[start:end].rstrip()
            self.stop_ids.update(i for t, i in self._special_tokens.items() if turn.endswith(t))
        return [[span] for span in spans]

    def _choose(self, chat: Chat, turns: list[list[Span]]) -> list[Span]:
        answers = [(i, m) for i, m in enumerate(chat.messages) if m["role"] == "assistant"]
        pairs = list(zip(answers, turns, strict=True))
        return [
            span
            for (index, message), spans in (pairs[-1:] if self._train_on == "last" else pairs)
            if index >= chat.prompt_messages and message.get("weight", 1)
            for span in spans
        ]


def _marked_parts(turn: Span, marked: list[Span], text: str, delimiters: Delimiters) -> list[Span]:
    """Markers choose within a turn. Wherever they stand, its header is out and its end is in."""
    start, end = turn
    parts = [(max(a, start), min(b, end)) for a, b in marked if a < end and b >= start]
    if not parts:
        return []
    end_token = next(token for token in delimiters.ends if text.endswith(token, 0, end))
    marked_until = parts[-1][1]
    only_the_end_is_left = text[marked_until:end].strip() == end_token
    return [*parts, (marked_until if only_the_end_is_left else end - len(end_token), end)]
