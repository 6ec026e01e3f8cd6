"""Refuses a misspelt command or flag, and names the nearest right one."""

import difflib
from collections.abc import Collection
from typing import Any

from shardwright.errors import InputError

# Other trainers' names for our flags. Their spelling would lead to a wrong one.
_KNOWN_ELSEWHERE = {
    "batch-size": "global-batch",
    "dataset": "data",
    "gradient-checkpointing": "recompute",
    "learning-rate": "lr",
    "lr-scheduler-type": "lr-schedule",
    "max-grad-norm": "clip",
    "max-length": "seq-len",
    "max-seq-length": "seq-len",
    "max-steps": "steps",
    "model-name-or-path": "model",
    "nproc-per-node": "nproc",
    "num-train-epochs": "epochs",
    "output-dir": "out",
    "per-device-train-batch-size": "micro-batch",
    "save-steps": "save-every",
    "save-total-limit": "keep",
}


def nearest(word: str, names: Collection[str]) -> str:
    """`names` are written with hyphens, and without leading ones."""
    known = {theirs: ours for theirs, ours in _KNOWN_ELSEWHERE.items() if ours in names}
    known |= {name: name for name in names}
    word = word.lstrip("-").replace("_", "-").lower()[:100]
    return known[difflib.get_close_matches(word, known, n=1, cutoff=0)[0]]


def check_spelling(command: Any, arguments: list[str], called: str = "shardwright") -> None:
    """`command` is typer's. Its own check suggests nothing, or three flags in no useful order."""
    value_counts = {"--help": 0}
    for option in command.params:
        if option.param_type_name == "option":
            for flag in option.opts + option.secondary_opts:
                value_counts[flag] = 0 if option.is_flag else option.nargs

    rest = list(reversed(arguments))
    while rest and (argument := rest.pop()) != "--":
        if argument.startswith("-") and argument != "-":
            flag, has_value, _ = argument.partition("=")
            if flag not in value_counts:
                right = nearest(flag, [known.lstrip("-") for known in value_counts])
                raise InputError(f"{called} has no flag {flag}: the nearest is --{right}")
            del rest[max(0, len(rest) - value_counts[flag] + bool(has_value)) :]
        elif subcommands := getattr(command, "commands", None):
            if argument not in subcommands:
                right = nearest(argument, subcommands)
                raise InputError(f"{called} has no command {argument}: the nearest is {right}")
            return check_spelling(subcommands[argument], rest[::-1], f"{called} {argument}")
