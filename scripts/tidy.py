"""Runs clang-tidy on every C++ file of a build: python scripts/tidy.py BUILD_DIR [FILE...]

Parsing libtorch takes far longer than checking a file, and clang-tidy reads only precompiled
headers of its own version. So this makes one with the matching compiler. Some checks walk all of it
for every file, so it leaves out the bodies of the libraries' functions, as clangd does, and checks
a layer or a test program as its unity build does, in one piece. That would hide a missing include,
so each of its files must also compile alone.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LLVM = os.environ.get("LLVM_VERSION", "22")
LANGUAGE = ["-std=gnu++20", "-w"]


def preprocessor_flags(command: str) -> list[str]:
    return shlex.split(
        " ".join(re.findall(r"(?<= )(?:-[DI]|-isystem )(?:\"[^\"]*\"|\S+)", command))
    )


def sources_in(file: Path) -> list[Path]:
    """A unity build compiles a file that includes a layer's."""
    if file.parent.name != "Unity":
        return [file]
    return [Path(name) for name in re.findall(r'#include "(.*)"', file.read_text())]


def precompile(header: Path, flags: list[str], output: Path) -> list[str]:
    flags = [flag for flag in flags if not flag.endswith("_EXPORTS")]
    compiler = [f"clang++-{LLVM}", *LANGUAGE, *flags, "-Xclang", "-skip-function-bodies"]
    subprocess.run([*compiler, "-x", "c++-header", header, "-o", output], check=True)
    return ["-include-pch", str(output)]


def tracked(pattern: str) -> list[str]:
    command = ["git", "ls-files", pattern]
    return subprocess.check_output(command, cwd=ROOT, text=True).split()


def passes(command: list[str]) -> bool:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> None:
    build = Path(sys.argv[1]).resolve()
    entries = json.loads((build / "compile_commands.json").read_text())
    flags = {Path(entry["file"]): preprocessor_flags(entry["command"]) for entry in entries}
    units = {source: unit for unit in flags for source in sources_in(unit)}
    without_pch = {Path(entry["file"]) for entry in entries if "cmake_pch" not in entry["command"]}
    core, bindings = ROOT / "cmake/precompiled.cpp", ROOT / "python/bindings/module.cpp"
    files = [ROOT / name for name in sys.argv[2:] or tracked("*.cpp")]
    for name in tracked("*.clang-tidy"):  # a unity file looks for them in the build
        if (build / name).parent.exists():
            shutil.copy(ROOT / name, build / name)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        core_pch, bindings_pch = threads.map(
            lambda source: precompile(
                source.with_name("precompiled.h"),
                flags[units[source]],
                build / f"tidy-{source.stem}.pch",
            ),
            (core, bindings),
        )

        ours = f"--header-filter=^{ROOT}/(apps|include|python/bindings|src|tests)/"
        checks, compiles = {}, []
        for file in files:
            unit = units.get(file, file)
            own = flags.get(unit, flags[core])  # for the files that this build leaves out
            pch = bindings_pch if file.parent == bindings.parent else core_pch
            options = [*LANGUAGE, *own, *([] if unit in without_pch else pch)]
            tidy = [f"clang-tidy-{LLVM}", "--quiet", ours, str(unit)]
            if unit != file:
                compiles.append([f"clang++-{LLVM}", "-fsyntax-only", *options, str(file)])
            checks[unit] = [*tidy, "--", *options]
        passed = list(threads.map(passes, [*checks.values(), *compiles]))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} checks of {len(files)} files pass")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
