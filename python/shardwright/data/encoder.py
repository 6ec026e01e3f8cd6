"""Turns rows into tokens and labels, with one tokenizer call for many rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from shardwright.data.chat import ChatRenderer
from shardwright.data.options import DataOptions
from shardwright.data.place import Place, quote
from shardwright.data.rows import Chat, Ids, Row, Text
from shardwright.data.template import Span
from shardwright.data.token_file import NO_TARGET, Tokens
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import InputError

# A batch ends at either bound, which keeps memory flat for short rows and for long ones.
_BATCH_ROWS = 1024
_BATCH_SIZE = 1 << 20  # characters or ids


@dataclass(frozen=True)
class Sample:
    place: Place
    tokens: Tokens
    labels: Tokens
    is_document: bool = False
    has_own_labels: bool = False


@dataclass(frozen=True)
class _RenderedChat:
    text: str
    targets: list[Span]


_Ready = _RenderedChat | Text | Ids


class Encoder:
    """Loads the tokenizer only when a row needs it."""

    def __init__(self, options: DataOptions, template: str | None) -> None:
        self._options = options
        self._template = template
        self._tokenizer: Tokenizer = None
        self._chats: ChatRenderer | None = None

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(sorted(self._chats.stop_ids)) if self._chats else ()

    def encode(self, rows: Iterable[tuple[Place, Row]]) -> Iterator[Sample]:
        batch: list[tuple[Place, _Ready]] = []
        size = 0
        for place, row in rows:
            with place.blamed():
                ready = self._make_ready(row)
            batch.append((place, ready))
            size += len(ready.input_ids if isinstance(ready, Ids) else ready.text)
            if len(batch) >= _BATCH_ROWS or size >= _BATCH_SIZE:
                yield from self._encode_batch(batch)
                batch, size = [], 0
        yield from self._encode_batch(batch)

    def _load_tokenizer(self) -> None:
        if self._tokenizer is None:
            self._tokenizer = load_tokenizer(self._options.model_dir)

    @cached_property
    def _eos_id(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise InputError(
                'The tokenizer has no token to end a text with. Set "eos_token" in '
                f"{self._options.model_dir / 'tokenizer_config.json'}."
            )
        return int(self._tokenizer.eos_token_id)

    def _make_ready(self, row: Row) -> _Ready:
        if isinstance(row, Ids):
            return row
        self._load_tokenizer()
        ready = self._render(row) if isinstance(row, Chat) else row
        _check_unicode(ready.text)
        return ready

    def _render(self, chat: Chat) -> _RenderedChat:
        if self._chats is None:
            self._chats = ChatRenderer(self._tokenizer, self._template, self._options)
        return _RenderedChat(*self._chats.render(chat))

    def _encode_batch(self, batch: list[tuple[Place, _Ready]]) -> Iterator[Sample]:
        # A chat template writes its own BOS; for plain text that is the tokenizer's choice.
        chats = self._tokenize([r.text for _, r in batch if isinstance(r, _RenderedChat)], False)
        texts = self._tokenize([r.text for _, r in batch if isinstance(r, Text)], True)
        for place, row in batch:
            if isinstance(row, Ids):
                yield self._given_sample(place, row)
            elif isinstance(row, Text):
                yield self._text_sample(place, row, next(texts))
            else:
                yield self._chat_sample(place, row, next(chats))

    def _tokenize(self, texts: list[str], add_special_tokens: bool) -> Iterator[Any]:
        if not texts:
            return iter(())
        batch = self._tokenizer(
            texts,
            add_special_tokens=add_special_tokens,
            return_attention_mask=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        return zip(batch["input_ids"], batch["offset_mapping"], strict=True)

    def _given_sample(self, place: Place, row: Ids) -> Sample:
        self._check_range(place, '"input_ids" holds', row.input_ids)
        tokens = np.array(row.input_ids, np.int32)
        if row.labels is None:
            return Sample(place, tokens, tokens)
        self._check_range(place, '"labels" holds', [i for i in row.labels if i != NO_TARGET])
        return Sample(place, tokens, np.array(row.labels, np.int32), has_own_labels=True)

    def _text_sample(self, place: Place, row: Text, encoding: Any) -> Sample:
        ids, offsets = encoding
        tokens = self._tokens(place, ids if ids[-1:] == [self._eos_id] else [*ids, self._eos_id])
        labels = tokens.copy()
        if row.prompt_length is not None and self._options.train_on != "all":
            completion = (i for i, (_, end) in enumerate(offsets) if end > row.prompt_length)
            labels[: next(completion, len(tokens) - 1)] = NO_TARGET
        return Sample(place, tokens, labels, is_document=row.prompt_length is None)

    def _chat_sample(self, place: Place, row: _RenderedChat, encoding: Any) -> Sample:
        ids, offsets = encoding
        tokens = self._tokens(place, ids)
        labels = np.full_like(tokens, NO_TARGET)
        for start, end in row.targets:
            first = bisect_right(offsets, start, key=itemgetter(1))
            last = bisect_left(offsets, end, key=itemgetter(0))
            labels[first:last] = tokens[first:last]
        return Sample(place, tokens, labels)

    def _tokens(self, place: Place, ids: list[int]) -> Tokens:
        self._check_range(place, "the tokenizer gives the id", ids)
        return np.array(ids, np.int32)

    def _check_range(self, place: Place, subject: str, ids: list[int]) -> None:
        size = self._options.vocab_size
        if ids and (min(ids) < 0 or max(ids) >= size):
            wrong = next(i for i in ids if not 0 <= i < size)
            raise place.error(
                f"{subject} {quote(wrong)}, but the model's vocabulary has {size} tokens "
                f"(0 to {size - 1}; a label may also be -100). Use this model's own tokenizer."
            )


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text holds {quote(text[error.start])}, half of a surrogate pair, as an emoji "
            "that was cut in two leaves. Remove it."
        ) from None
