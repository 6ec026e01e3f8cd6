"""Makes the fields of Settings flags, keys of a YAML file, and keywords of a Python call."""

import inspect
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer

from shardwright.errors import InputError
from shardwright.settings import Settings, aliases, flag_of
from shardwright.settings.config_file import Entry, check_is_first, read_config
from shardwright.settings.spelling import hint_for, nearest

_FIELDS = inspect.signature(Settings).parameters
_TYPES = get_type_hints(Settings)
_LISTS = [name for name, kind in _TYPES.items() if list[str] in (kind, *get_args(kind))]
_TUPLES = [name for name, kind in _TYPES.items() if get_origin(kind) is tuple]
_SWITCHES = [name for name, kind in _TYPES.items() if kind in (bool, bool | None)]
_SPLIT_AT_COMMAS = (
    "lora_targets",
    "train_modules",
    "sub_modules_to_wrap",
    "allow_change",
    "report_to",
)
_ALIASES = {"encoding": "data_encoding"}
_TAKE_JSON = ("rope_scaling",)
_PATTERNS = ("lora_rank_pattern", "lora_alpha_pattern")
_NOTES_KEY = "record"  # of a run's settings.yaml: what it holds beside the flags


def run_command(app: typer.Typer, arguments: list[str]) -> None:
    typer.main.get_command(app)(spell_out(in_our_words(arguments)), prog_name="shardwright")


def settings_from(keywords: dict[str, Any], only: tuple[str, ...] = tuple(_FIELDS)) -> Settings:
    """Converts and checks Python's keywords as it would flags. None stands for the default."""
    given: dict[str, Any] = {}
    for name, value in keywords.items():
        is_single = isinstance(value, str | int | float)
        pair = (
            aliases.translate(name, str(value)) if is_single else (aliases.SAME.get(name, name), "")
        )
        if value is None or pair is None:
            continue
        if (ours := _ALIASES.get(pair[0], pair[0])) in given:
            raise InputError(f"{name} is {ours} by another name, and both are given: give one")
        given[ours] = pair[1] if is_single and pair[1] != str(value) else value
    arguments = ["--config", os.fspath(given.pop("config"))] if "config" in given else []
    for name in sorted(given.keys() - set(only)):
        if name in _FIELDS:
            raise InputError(f"{name} is a setting of `shardwright train` alone: leave it out")
        if advice := aliases.advice_for(name):
            raise InputError(f"there is no setting {name}: {advice}")
        right = nearest(name, [flag_of(each)[2:] for each in only]).replace("-", "_")
        raise InputError(f"there is no setting {name}: the nearest is {right}")
    made: list[Settings] = []
    app = typer.Typer(add_completion=False)
    app.command()(with_settings(lambda settings: made.append(settings), only))
    typed = {name: _as_typed(name, value) for name, value in given.items()}
    try:
        typer.main.get_command(app).main(arguments, standalone_mode=False, default_map=typed)
    except typer.BadParameter as error:
        name = str(error.param and error.param.name)
        raise InputError(f"{name} cannot be {given.get(name)!r}: {error.message}") from None
    return made[0]


def _as_typed(name: str, value: Any) -> str | list[str]:
    if name in _PATTERNS and isinstance(value, dict):
        return [f"{key}={number}" for key, number in value.items()]
    is_several = isinstance(value, list | tuple | set)
    if name in _LISTS + _TUPLES:
        return [str(item) for item in (value if is_several else [value])]
    if name in _TAKE_JSON and isinstance(value, dict):
        return json.dumps(value)
    if is_several or isinstance(value, dict):
        raise InputError(f"{name} takes one value, not several")
    return str(value)


def with_settings(
    run: Callable[..., None], only: tuple[str, ...] = tuple(_FIELDS)
) -> Callable[..., None]:
    """A typer command that passes Settings to `run`. Its further parameters are flags too."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    own = [each.replace(kind=keyword) for each in inspect.signature(run).parameters.values()][1:]

    def command(config: Path | None, **values: Any) -> None:
        own_values = {parameter.name: values.pop(parameter.name) for parameter in own}
        for name in _SPLIT_AT_COMMAS:
            if values.get(name):
                values[name] = [part for item in values[name] for part in item.split(",") if part]
        run(Settings(**values), **own_values)

    option = typer.Option(
        is_eager=True, callback=_use_config, help="A YAML file with flags as keys; flags win."
    )
    config = inspect.Parameter(
        "config", keyword, default=None, annotation=Annotated[Path | None, option]
    )
    parameters = [config, *own, *(_FIELDS[name] for name in only)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = run.__doc__
    return command


def in_our_words(arguments: list[str]) -> list[str]:
    """Takes underscores for hyphens, and other trainers' flags that mean the same as ours."""
    if arguments[:1] in (["checkpoint"], ["report"]):
        return arguments
    words, ours = arguments[::-1], []
    while words:
        word = words.pop()
        flag, has_value, value = word.partition("=")
        name = flag[2:].replace("-", "_") if flag.startswith("--") else ""
        if name not in {*_FIELDS, *aliases.SAME, *aliases.SWITCHES}:
            is_negation = name.removeprefix("no_") in _SWITCHES and not has_value
            ours.append(flag_of(name) if is_negation else word)
            continue
        is_switch = name in aliases.SWITCHES or name in _SWITCHES
        if not has_value and is_switch:
            value = words.pop() if words and aliases.is_switch_value(words[-1]) else "true"
        elif not has_value and not words:
            ours.append(flag_of(aliases.SAME.get(name, name)))
            break
        elif not has_value:
            value = words.pop()
        if pair := aliases.translate(name, value):
            ours += _as_flag(*pair)
    return ours


def _as_flag(name: str, value: str) -> list[str]:
    if name not in _SWITCHES:
        return [flag_of(name), value]
    if not aliases.is_switch_value(value):
        raise InputError(f"{flag_of(name)} is {value!r}: give true or false")
    return [flag_of(name if aliases.is_on(value) else "no_" + name)]


def spell_out(arguments: list[str]) -> list[str]:
    """Accepts `--data a b`, as a shell's glob gives it."""
    lists = {flag_of(name) for name in _LISTS}
    spelled: list[str] = []
    for argument in arguments:
        if len(spelled) > 1 and spelled[-2] in lists and not argument.startswith("-"):
            spelled += [spelled[-2], argument]
        else:
            spelled.append(argument)
    return spelled


def _use_config(context: typer.Context, path: Path | None) -> Path | None:
    """The file's values become the flags' defaults. One file serves every command."""
    if path is None:
        return None
    options = {option.name: option for option in context.command.params}
    defaults: dict[str, Any] = {}
    seen: dict[str, Entry] = {}
    for entry in read_config(path):
        if entry.key == _NOTES_KEY:
            continue
        name, is_negated = _field_of(entry)
        value = None if entry.is_null() else _value_of(entry, name)
        if isinstance(value, str):
            theirs = entry.key.lstrip("-").replace("-", "_")
            pair = aliases.translate(theirs, value)
            if pair is None:
                continue
            value = pair[1]
        check_is_first(entry, name, seen)
        if name in options and value is not None:
            try:
                converted = options[name].process_value(context, value)
            except typer.BadParameter as error:
                raise entry.refusal(f"cannot be {value!r}: {error.message}") from None
            defaults[name] = not converted if is_negated else value
    context.default_map = defaults | dict(context.default_map or {})
    return path


def _field_of(entry: Entry) -> tuple[str, bool]:
    name = entry.key.lstrip("-").replace("-", "_")
    name = (
        aliases.SWITCHES[name][0]
        if name in aliases.SWITCHES
        else (_ALIASES | aliases.SAME).get(name, name)
    )
    if name.startswith("no_") and name[3:] in _SWITCHES:
        return name[3:], True
    if name not in _FIELDS:
        keys = [flag_of(key)[2:] for key in (*_FIELDS, *(f"no_{each}" for each in _SWITCHES))]
        raise InputError(f"{entry.place} has the unknown key {entry.key}: {hint_for(name, keys)}")
    return name, False


def _value_of(entry: Entry, name: str) -> str | list[str]:
    if name in _TUPLES:
        return " ".join(entry.several()).replace(",", " ").split()
    if name in _PATTERNS and entry.is_mapping():
        return _as_typed(name, json.loads(entry.as_json()))
    if name in _LISTS:
        return entry.several()
    return entry.as_json() if name in _TAKE_JSON else entry.one()
