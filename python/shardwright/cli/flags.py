"""Makes the fields of Settings the flags of a command and the keys of its YAML file."""

import difflib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from shardwright.errors import InputError
from shardwright.train.settings import Settings, flag_of

_FIELDS = inspect.signature(Settings).parameters
_PATH_LISTS = ("data", "eval_data")
_NAME_LISTS = ("lora_targets", "sub_modules_to_wrap", "allow_change")
_SWITCHES = ("pack", "shuffle", "reshard_after_forward")


def with_settings(
    run: Callable[[Settings], None], only: tuple[str, ...] = tuple(_FIELDS)
) -> Callable[..., None]:
    """A typer command that passes its flags to `run`."""

    def command(config: Path | None, **values: Any) -> None:
        for name in _NAME_LISTS:
            if values.get(name):
                values[name] = [part for item in values[name] for part in item.split(",") if part]
        run(Settings(**values))

    option = typer.Option(
        is_eager=True, callback=_use_config, help="A YAML file with flags as keys; flags win."
    )
    config = inspect.Parameter(
        "config",
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[Path | None, option],
    )
    parameters = [config, *(_FIELDS[name] for name in only)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = run.__doc__
    return command


def spell_out(arguments: list[str]) -> list[str]:
    """Accepts `--data a b`, as a shell's glob gives it, and `--pack false`."""
    lists = {flag_of(name) for name in _PATH_LISTS + _NAME_LISTS}
    switches = {flag_of(name) for name in _SWITCHES}
    spelled: list[str] = []
    for argument in arguments:
        if spelled and spelled[-1] in switches and argument.lower() in ("true", "false"):
            if argument.lower() == "false":
                spelled[-1] = "--no-" + spelled[-1][2:]
        elif len(spelled) > 1 and spelled[-2] in lists and not argument.startswith("-"):
            spelled += [spelled[-2], argument]
        else:
            spelled.append(argument)
    return spelled


def _use_config(context: typer.Context, path: Path | None) -> Path | None:
    """The file's values become the flags' defaults, and so are converted and checked as flags."""
    if path is not None:
        entries = _read_yaml(path).items()
        context.default_map = dict(
            _as_flag(str(key), value, path) for key, value in entries if value is not None
        )
    return path


def _read_yaml(path: Path) -> dict[Any, Any]:
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read --config {path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"--config {path} must hold lines of the form `flag: value`")
    return content


def _as_flag(key: str, value: Any, path: Path) -> tuple[str, Any]:
    name = key.lstrip("-").replace("-", "_")
    if name.startswith("no_") and name[3:] in _SWITCHES and isinstance(value, bool):
        return name[3:], not value
    if name not in _FIELDS:
        nearest = difflib.get_close_matches(name, _FIELDS, n=1, cutoff=0)[0]
        raise InputError(f"{path} has the unknown key {key}: the nearest is {flag_of(nearest)[2:]}")
    if name in (*_PATH_LISTS, *_NAME_LISTS, "betas"):
        return name, [str(item) for item in (value if isinstance(value, list) else [value])]
    return name, json.dumps(value) if isinstance(value, dict) else str(value)
