"""Finds the torch to build against: the one that the user has installed.

FindLibtorch.cmake runs this file for the folder. scikit-build-core calls its hooks (see
pyproject.toml), so that a wheel requires the very torch that it was built with.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

_OLDEST = (2, 11)
_ASK = "import importlib.util as u; print(u.find_spec('torch').origin)"


def find_torch() -> Path | None:
    if given := os.environ.get("SHARDWRIGHT_TORCH_ROOT"):
        return Path(given).absolute()
    # pip hides the user's packages from an isolated build through PYTHONPATH, which -E ignores.
    for options in ([], ["-E"]):
        answer = subprocess.run([sys.executable, *options, "-c", _ASK], capture_output=True)
        origin = Path(os.fsdecode(answer.stdout.strip()))
        if origin.is_file():
            return origin.parent
    return None


def _release(root: Path | None) -> str:
    if root is None or not (root / "version.py").is_file():
        raise SystemExit(f"error: no torch is at {root or sys.prefix}: install it first")
    release: str = runpy.run_path(str(root / "version.py"))["__version__"].partition("+")[0]
    if tuple(map(int, release.split(".")[:2])) < _OLDEST:
        raise SystemExit(f"error: torch {release} is too old: install 2.11 or newer")
    return release


class Requirement:
    """The hooks of a dynamic-metadata provider."""

    _is_sdist = False

    def build_state(self, state: str) -> None:
        self._is_sdist = state == "sdist"

    def get_requires_for_dynamic_metadata(self, _settings: Any) -> list[str]:
        return [] if find_torch() else ["torch>={}.{}".format(*_OLDEST)]

    def dynamic_metadata(self, _settings: Any, _project: Any) -> dict[str, list[str]]:
        return {"dependencies": [] if self._is_sdist else [f"torch=={_release(find_torch())}"]}

    def dynamic_wheel(self, _settings: Any) -> dict[str, bool]:
        return {"dependencies": True}


if __name__ == "__main__":
    print(find_torch() or "")
