"""Names the nearest flag or command to a misspelt one."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperGroup

from shardwright.errors import InputError
from shardwright.settings.aliases import SAME, advice_for


def nearest(word: str, names: Collection[str]) -> str:
    """`names` are written with hyphens, and without leading ones."""
    known = {
        _dashed(theirs): _dashed(ours) for theirs, ours in SAME.items() if _dashed(ours) in names
    }
    known |= {name: name for name in names}
    word = word.lstrip("-").replace("_", "-").lower()[:100]
    return known[difflib.get_close_matches(word, known, n=1, cutoff=0)[0]]


def hint_for(word: str, names: Collection[str], prefix: str = "") -> str:
    """What to say of a setting that is not among `names`."""
    advice = advice_for(word.lstrip("-").replace("-", "_")) if "nproc" in names else None
    return advice or f"the nearest is {prefix}{nearest(word, names)}"


def _dashed(name: str) -> str:
    return name.replace("_", "-")


class Suggesting(TyperGroup):
    """typer would suggest nothing for a misspelt flag, or three in no useful order."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _naming_the_nearest_flag():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _naming_the_nearest_flag():
            return super().invoke(ctx)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        right = nearest(cmd_name, self.commands)
        raise InputError(f"{ctx.command_path} has no command {cmd_name}: the nearest is {right}")


@contextmanager
def _naming_the_nearest_flag() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "NoSuchOption":  # a class that typer does not export
            raise
        context, flag = vars(error)["ctx"], vars(error)["option_name"]
        options = context.command.get_params(context)
        known = [name for option in options for name in option.opts + option.secondary_opts]
        names = [name[2:] for name in known if name.startswith("--")]
        hint = hint_for(flag, names, "--") if len(flag) > 2 else "flags start with two hyphens"
        raise InputError(f"{context.command_path} has no flag {flag}: {hint}") from None
