"""Where the compiled parts are, and whether they fit the installed torch."""

import importlib.util
import json
import os
import re
import shlex
import sys
from pathlib import Path
from urllib.parse import unquote


def _folder_of(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).parent if spec and spec.origin else None


def native_dir() -> Path:
    """The install prefix: it holds bin/, lib/ and include/."""
    if folder := _folder_of("shardwright._C"):
        return folder
    raise ImportError("shardwright's compiled parts are missing: run `make build`")


def rank_program() -> Path:
    """Also makes the processes that this one starts load the torch that was checked."""
    torch = _torch_dir()
    ours = [str(torch / "lib")]
    cuda_runtime = [str(path.parent) for path in torch.parent.glob("nvidia/*/lib/libcudart.so*")]
    theirs = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    os.environ["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys([*ours, *theirs, *cuda_runtime]))
    return native_dir() / "bin" / "shardwright-rank"


def _torch_dir() -> Path:
    if folder := _folder_of("torch"):
        return folder
    raise ImportError(f"torch is not installed: run {_install_torch(_built_with())}")


def _built_with() -> str:
    return (native_dir() / "lib" / "torch-version.txt").read_text().strip()


def torch_version() -> str:
    """Of the torch that an import would load, with its build: 2.11.0+cu130."""
    path = _torch_dir() / "version.py"
    if found := re.search(r"^__version__ *= *['\"](.+)['\"]", path.read_text(), re.MULTILINE):
        return found[1]
    raise ImportError(f"{path} names no version: install torch again")


def check_torch(built_with: str, installed: str) -> None:
    """libtorch's ABI changes between versions, and a mismatch shows as an undefined symbol."""
    # Builds (+cu130, +cpu) are compared only if both sides name one.
    if built_with.partition("+")[0] == installed or built_with in (
        installed,
        installed.partition("+")[0],
    ):
        return
    raise ImportError(
        f"shardwright was built with torch {built_with}, but torch {installed} is installed. "
        f"Run {_install_torch(built_with)}, or build for this torch with {_build_again()}"
    )


def check_installed_torch() -> None:
    check_torch(_built_with(), torch_version())


def check_on_import() -> None:
    """The command checks for itself, so that it can print the message without a traceback."""
    program = Path(sys.argv[0] if sys.argv else "").name
    is_command = program == "shardwright" or (program == "-m" and "shardwright" in sys.orig_argv)
    if not is_command and _folder_of("shardwright._C"):
        check_installed_torch()


def _install_torch(version: str) -> str:
    release, _, build = version.partition("+")
    return f"`pip install torch=={release}`" + (f" (its {build} build)" if build else "")


def _build_again() -> str:
    """From where pip says that this copy came. Its cache would only give the same wheel again."""
    from importlib import metadata

    pip = "pip install --force-reinstall --no-deps --no-cache-dir"
    try:
        origin = json.loads(metadata.distribution("shardwright").read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        origin = {}
    if commit := origin.get("vcs_info", {}).get("commit_id"):
        url = f"git+{origin['url']}@{commit}"
        return f"`{pip} {shlex.quote(url)}`"
    if "dir_info" in origin:
        folder = shlex.quote(unquote(origin["url"].removeprefix("file://")))
        return f"`{pip} {'-e ' if origin['dir_info'].get('editable') else ''}{folder}`"
    return f"`{pip} .` in its source folder"
