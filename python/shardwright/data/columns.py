"""Decides which of a row's columns hold its content."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import product

from shardwright.data.fields import Fields, normal_name, without_nulls
from shardwright.data.place import quote
from shardwright.data.progress import warn
from shardwright.data.verdicts import (
    VERDICT_COLUMNS,
    Verdicts,
    is_paired,
    refuse_pair,
    refuse_steps,
)
from shardwright.errors import InputError

Kind = tuple[str, ...]
"""The columns that make a row what it is."""

TARGET_MASKS = (
    *("completion_mask", "response_mask", "assistant_masks", "assistant_mask"),
    *("assistant_tokens_mask", "loss_mask", "loss_masks", "loss_weights", "label_mask"),
)
_BESIDE_IDS = (
    "labels",
    "attention_mask",
    "position_ids",
    "seq_lengths",
    "cu_seqlens",
    *TARGET_MASKS,
)

# In order of precedence. After them comes any one question with any one answer.
_KINDS: tuple[Kind, ...] = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
    ("conversation",),
)
_QUESTIONS = ("instruction", "question", "prompt", "query", "problem", "user", "human")
_ANSWERS = ("output", "answer", "response", "completion", "solution", "assistant")
BESIDE_CHATS = ("system", "system_prompt", "tools", "chat_template_kwargs")
_BESIDE_PAIRS = ("input", "context", "history")
_KNOWN = frozenset().union(
    *_KINDS, _QUESTIONS, _ANSWERS, BESIDE_CHATS, _BESIDE_PAIRS, _BESIDE_IDS, VERDICT_COLUMNS
)
_OF_PAIRS = ("chosen", "rejected", "prompt_ids", "prompt_input_ids", "completion_ids")
_IGNORE = "ignore"
_MOST_NAMES_KEPT = 20


class Columns:
    how_to_name = (
        'A row needs "messages", "conversations", "prompt" and "completion", "instruction" and '
        '"output", "question" and "answer", "text", or "input_ids". Name other columns with '
        "--columns, as in --columns question=Frage,answer=Antwort or --columns text=body."
    )

    def __init__(self, flag_value: str | None) -> None:
        self._named = _parse_flag(flag_value or "")
        self._unseen = set(self._named)
        self._ignored: dict[str, None] = {}
        self._kinds: Counter[Kind] = Counter()
        self._empty: Counter[str] = Counter()
        self._verdicts = Verdicts()
        self._sides = lru_cache(maxsize=256)(self._find_sides)
        self._layout = lru_cache(maxsize=256)(self._find_layout)
        self._note_use = lru_cache(maxsize=256)(self._note_first_use)

    def is_wanted(self, name: str) -> bool:
        ours = self._our_name(name)
        return ours in _KNOWN or ours in _OF_PAIRS or is_paired(ours)

    def is_header(self, names: Iterable[str]) -> bool:
        ours = {self._our_name(name) for name in names}
        return bool(_kinds_among(ours)) or sum(map(is_paired, ours)) > 1 or "completion_ids" in ours

    def take(self, record: Fields, is_meant: Callable[[str], bool]) -> Fields:
        """Moves the columns that are meant out of the record, under our names."""
        names = [name for name in record if is_meant(self._our_name(name))]
        self._unseen -= set(map(normal_name, names))
        taken = {self._our_name(name): record.pop(name) for name in names}
        return dict.fromkeys(taken) | without_nulls(taken)

    def select(self, record: Fields) -> tuple[Kind, Fields]:
        """The row's kind, and the columns that we know, under our names."""
        present = without_nulls(record)
        names = tuple(present)
        if sides := self._sides(names):
            refuse_pair({ours: present[name] for ours, name in sides.items()}, sides)
        theirs, kinds = self._layout(names)
        fields = {ours: present[name] for ours, name in theirs.items()}
        if len(kinds) > 1:  # a table with several kinds of row leaves the others' cells empty
            kinds = [kind for kind in kinds if any(fields[key] != "" for key in kind)] or kinds[:1]
        if len(kinds) > 1 and kinds[0] not in _KINDS:
            choices = " or ".join(f"question={theirs[q]},answer={theirs[a]}" for q, a in kinds[:3])
            raise InputError(
                f"several columns could be the question or the answer. Give --columns {choices}."
            )
        self._note_use(names, kinds[0], self._check_verdicts(kinds[0], fields, theirs))
        self._kinds[kinds[0]] += 1
        for key in kinds[0]:
            if fields[key] == "":
                self._empty[theirs[key]] += 1
        return kinds[0], fields

    def warn_of_oddities(self) -> None:
        """What is allowed, but is also how a fault in an export would look."""
        self._verdicts.warn_of_doubts()
        if len(self._kinds) > 1:
            kinds = (f"{count:,} with {' and '.join(kind)}" for kind, count in self._kinds.items())
            warn(f"the rows are of several kinds: {', '.join(kinds)}.")
        for name, count in self._empty.items():
            warn(f"{quote(name)} is empty in {count:,} row(s).")
        if self._unseen:
            warn(f"--columns names {quote(sorted(self._unseen))}, which no row here has.")
        if self._ignored:
            shown = list(map(quote, self._ignored))
            names = ", ".join(shown[:_MOST_NAMES_KEPT]) + (
                ", ..." if shown[_MOST_NAMES_KEPT:] else ""
            )
            warn(f"these columns are not used: {names}. --columns chooses others.")

    def _our_name(self, name: str) -> str:
        normal = normal_name(name)
        return self._named.get(normal, normal)

    def _find_sides(self, names: tuple[str, ...]) -> dict[str, str]:
        """The row's names for the sides of a preference pair, unless the flag takes one of them."""
        paired = {self._our_name(name): name for name in names if is_paired(normal_name(name))}
        if any(ours in _KNOWN for ours in paired):
            return {}
        return {ours: name for ours, name in paired.items() if ours != _IGNORE}

    def _check_verdicts(self, kind: Kind, fields: Fields, theirs: dict[str, str]) -> Kind:
        if kind == ("input_ids",):
            fields = {key: value for key, value in fields.items() if key != "labels"}
        has_answer = kind not in (("text",), ("input_ids",))
        return self._verdicts.check(fields, theirs, has_answer)

    def _find_layout(self, names: tuple[str, ...]) -> tuple[dict[str, str], list[Kind]]:
        """The row's name for each column that we know, and the kinds that it may be."""
        theirs: dict[str, str] = {}
        for name in sorted(filter(self.is_wanted, names), key=self._claim):
            rival = theirs.setdefault(self._our_name(name), name)
            if rival != name and self._claim(rival) == self._claim(name):
                raise InputError(f"{quote(rival)} and {quote(name)} are one column. Remove one.")
        kinds = _kinds_among(set(theirs))
        if not kinds:
            refuse_steps({self._our_name(name): name for name in names})
            raise InputError(
                f"unknown kind of row, with the keys {quote(list(names))} (null values aside). "
                + self.how_to_name
            )
        named = {ours for ours, name in theirs.items() if normal_name(name) in self._named}
        most = max(len(named.intersection(kind)) for kind in kinds)
        return theirs, [kind for kind in kinds if len(named.intersection(kind)) == most]

    def _claim(self, name: str) -> tuple[bool, bool]:
        """Lowest for a column that the flag names, then for one that is spelt just as ours."""
        return normal_name(name) not in self._named, name not in _KNOWN

    def _note_first_use(self, names: tuple[str, ...], kind: Kind, verdicts: Kind) -> None:
        theirs, _ = self._layout(names)
        used = {theirs.get(key) for key in kind + _beside(kind) + verdicts}
        self._unseen -= set(map(normal_name, names))
        for name in names:
            is_meant = name in used or self._our_name(name) == _IGNORE
            if not is_meant and len(self._ignored) <= _MOST_NAMES_KEPT:
                self._ignored[name] = None


def _kinds_among(keys: set[str]) -> list[Kind]:
    questions = [key for key in _QUESTIONS if key in keys]
    if set(questions) <= {"user", "human"}:  # which may as well be a name or a mark
        questions.append("input")
    pairs = [pair for pair in product(questions, _ANSWERS) if pair not in _KINDS]
    return [kind for kind in (*_KINDS, *pairs) if keys.issuperset(kind)]


def _beside(kind: Kind) -> tuple[str, ...]:
    if kind == ("input_ids",):
        return _BESIDE_IDS
    if kind == ("text",):
        return ()
    if len(kind) == 1 or kind == ("prompt", "completion"):
        return BESIDE_CHATS
    return (*BESIDE_CHATS, "history", *details_of(kind))


def details_of(kind: Kind) -> tuple[str, ...]:
    """The columns that follow the question in the user's message."""
    if kind == ("instruction", "output"):
        return ("input",)
    return tuple(key for key in ("input", "context") if key not in kind)


def _parse_flag(text: str) -> dict[str, str]:
    named: dict[str, str] = {}
    for pair in filter(str.strip, text.split(",")):
        ours, _, theirs = map(normal_name, pair.partition("="))
        if ours not in {*_KNOWN, *_OF_PAIRS, _IGNORE} or not theirs or theirs in named:
            raise InputError(
                f"--columns holds {quote(pair)}. Give ROLE=COLUMN pairs with commas between them, "
                "each column once. A role is text, messages, prompt, completion, question, "
                "answer, context, system, history, tools, input_ids, labels, loss_mask, chosen, "
                "rejected, label or ignore."
            )
        named[theirs] = ours
    return named
