"""Has the `datasets` library fetch a data set. Its Arrow files are then read as any others."""

import sys
from pathlib import Path
from typing import Any

from shardwright.data.place import quote
from shardwright.data.progress import note
from shardwright.errors import InputError

PREFIX = "hf:"
_OPTIONS = ("config", "split", "revision")
_SPLITS_FOR_EVALUATION = ("validation", "valid", "val", "dev", "eval", "test")


def fetch(source: str, flag: str) -> list[Path]:
    """The files of `[hf:]NAME[,config=C][,split=S][,revision=R]`."""
    name, *pairs = source.removeprefix(PREFIX).split(",")
    options = dict(pair.partition("=")[::2] for pair in pairs)
    if not set(options) <= set(_OPTIONS) or not all(options.values()):
        raise InputError(
            f"{flag} {quote(source)}: after a hub data set's name may come config=, split= and "
            "revision=, as in hf:openai/gsm8k,config=main,split=test."
        )
    splits = _load(name, options, f"{flag} {quote(source)}")
    usual = _SPLITS_FOR_EVALUATION if flag == "--eval-data" else ("train",)
    wanted = [options["split"]] if "split" in options else usual
    if (split := next((split for split in wanted if split in splits), None)) is None:
        raise InputError(
            f"{flag} {quote(source)} has no split named {' or '.join(wanted)}. "
            f"Choose from {', '.join(splits)}, as in {PREFIX}{name},split={next(iter(splits))}."
        )
    note(f"{flag}: the split {split} of the data set {name}")
    return [Path(file["filename"]) for file in splits[split].cache_files]


def _load(name: str, options: dict[str, str], subject: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{subject}: no such file or folder. If it is a data set on the hub, run "
            "`pip install datasets`."
        ) from None
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(
            name, options.get("config"), revision=options.get("revision"), keep_in_memory=False
        )
    except Exception as error:  # it raises its own, its HTTP library's and pyarrow's
        reason = " ".join(str(error).split())[:400]
        raise InputError(
            f"{subject}: no such file or folder, and the hub did not give it ({reason}). Check the "
            "name; add ,config=NAME if it has several; if it is gated, run `hf auth login`."
        ) from None
