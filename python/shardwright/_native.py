"""Where the compiled parts are, and whether they fit the installed torch."""

import importlib.metadata
import importlib.util
from pathlib import Path


def native_dir() -> Path:
    """The install prefix: it holds bin/, lib/ and include/."""
    spec = importlib.util.find_spec("shardwright._C")
    if spec is None or spec.origin is None:
        raise ImportError("shardwright's compiled parts are missing: run `make build`")
    return Path(spec.origin).parent


def rank_program() -> Path:
    return native_dir() / "bin" / "shardwright-rank"


def check_torch(built_with: str, installed: str) -> None:
    """libtorch's ABI changes between versions, and a mismatch shows as an undefined symbol."""
    built_with, installed = (version.partition("+")[0] for version in (built_with, installed))
    if built_with != installed:
        raise ImportError(
            f"shardwright was built with torch {built_with}, but torch {installed} is installed. "
            f"Run `pip install torch=={built_with}`, or build again in shardwright's source folder "
            "with `pip install --no-build-isolation --force-reinstall --no-deps .`"
        )


def check_installed_torch() -> None:
    built_with = (native_dir() / "lib" / "torch-version.txt").read_text().strip()
    check_torch(built_with, importlib.metadata.version("torch"))
