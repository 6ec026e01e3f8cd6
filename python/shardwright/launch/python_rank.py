"""One rank of a job whose model is transformers', and so needs an interpreter."""

import functools
import gc
import importlib
import json
import sys
from pathlib import Path
from types import ModuleType


@functools.cache
def _load(name: str) -> ModuleType:
    """Torch and transformers make many objects that last, which each collection would walk."""
    gc.disable()
    module = importlib.import_module(name)
    gc.freeze()
    gc.enable()
    return module


def main() -> None:
    native = _load("shardwright._extension").native
    job, events, stop = map(Path, sys.argv[1:])

    def open_foreign(text: str) -> object:
        _load("shardwright.session.foreign")
        from shardwright.base.hub import read_assets
        from shardwright.session.foreign import ForeignModel

        settings = json.loads(text)
        if not settings["outline"]:
            return None
        if settings.get("frozen") and settings["weights"]:
            assets = read_assets(Path(settings["weights"]), settings["trust_remote_code"])
            return ForeignModel(settings, assets | {"config.json": settings["config"].encode()})
        paths = json.loads(job.read_text())["assets"]
        return ForeignModel(settings, {name: Path(paths[name]).read_bytes() for name in paths})

    native.run_rank(job, events, stop, open_foreign)


if __name__ == "__main__":
    main()
