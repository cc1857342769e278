"""Runs clang-format, clang-tidy, ruff and mypy. The folder `build` must be configured."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from changes import ROOT, changed_files, cpp_files, with_includes

Command = list[str]


@cache
def standard_includes(compiler: str) -> Command:
    """clang-tidy must read the standard library of the compiler that builds the project."""
    report = subprocess.run(
        [compiler, "-E", "-v", "-xc++", os.devnull], capture_output=True, text=True, check=True
    ).stderr
    folders = report.partition("<...> search starts here:")[2].partition("End of")[0].split("\n")
    paths = [Path(folder.strip()).resolve() for folder in folders if folder.strip()]
    # GCC's own intrinsics are in the folder of its version, and Clang has its own.
    return [f"-isystem{path}" for path in paths if not path.parent.name[0].isdigit()]


def tidy_commands(changed: set[Path] | None) -> list[Command]:
    """One for each unit of the build that holds a changed file, the largest first."""
    units = {}
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        source = Path(entry["file"])
        if source.name.startswith("cmake_pch"):
            continue
        if changed is None or ROOT / ".clang-tidy" in changed or changed & with_includes(source):
            units[source] = shlex.split(entry["command"])
    commands = []
    for source in sorted(units, key=lambda unit: -len(with_includes(unit))):
        compiler, *flags = units[source]
        # Clang cannot read GCC's precompiled header, and the sources must do without it.
        if "-include" in flags:
            del flags[flags.index("-include") : flags.index("-include") + 2]
        flags = [flag for flag in flags[: flags.index("-o")] if flag != "-Werror"]
        commands.append(
            ["clang-tidy", "--quiet", str(source), "--", *flags, *standard_includes(compiler)]
        )
    return commands


def passes(command: Command) -> bool:
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    verdict = "ok" if finished.returncode == 0 else f"failed\n{finished.stdout}{finished.stderr}"
    names = (word.removeprefix(f"{ROOT}/") for word in command[:3] if not word.startswith("-"))
    print(f"{' '.join(names)}: {verdict}", flush=True)
    return finished.returncode == 0


def main() -> int:
    changed = changed_files(__doc__)
    commands = [
        ["clang-format", "--dry-run", "--Werror", *map(str, cpp_files())],
        ["ruff", "check"],
        ["ruff", "format", "--check"],
    ]
    if changed is None or any(path.suffix in {".py", ".toml"} for path in changed):
        commands.append(["mypy"])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(pool.map(passes, commands + tidy_commands(changed)))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
