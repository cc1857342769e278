"""What a change touches: the files that differ from a commit, and the C++ that includes them."""

import argparse
import re
import subprocess
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def git_files(*arguments: str) -> set[Path]:
    listing = subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)
    return {ROOT / name for name in listing.split("\0") if name}


def changed_files(description: str | None) -> set[Path] | None:
    """Those that differ from the commit given with --since, new ones too; None without that."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--since", metavar="COMMIT", help="only what differs from it")
    commit = parser.parse_args().since
    if commit is None:
        return None
    untracked = git_files("ls-files", "-z", "--others", "--exclude-standard")
    return untracked | git_files("diff", "-z", "--name-only", "--no-renames", commit, "--")


def cpp_files() -> list[Path]:
    folders = ("common", "orchestrator", "worker", "tests")
    return sorted(path for folder in folders for path in (ROOT / folder).rglob("*.[ch]pp"))


@cache
def with_includes(source: Path) -> frozenset[Path]:
    """The file, and all of the project's that it includes, at any depth."""
    found = {source}
    if source.exists():
        for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
            beside = (source.parent / name).resolve()
            found |= with_includes(beside if beside.exists() else ROOT / name)
    return frozenset(found)
