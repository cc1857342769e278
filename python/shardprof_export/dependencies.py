"""Finds the files that an export depends on."""

import contextlib
import mmap
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from shardprof_export.errors import ExportError
from shardprof_export.model import Model

_LIBRARIES = ("torch", "transformers", "tokenizers", "timm", "torchvision", "peft", "diffusers")


def _version_files(library: str) -> Iterator[Path]:
    location = getattr(sys.modules.get(library), "__file__", None)
    if location is not None:
        package = Path(location).parent
        # A library that runs from its sources has only the first two.
        yield Path(location)
        yield from package.glob("version.py")
        yield from package.parent.glob(f"{library}-*.dist-info/METADATA")


def listing(model: Model) -> str:
    """For the orchestrator's cache: one absolute path a line.

    Links stay unresolved: removing one changes the result too.
    """
    files = [*model.files, *(path for library in _LIBRARIES for path in _version_files(library))]
    if model.repos:
        from shardprof_export.hf import hub  # noqa: PLC0415 (other sources do not need it)

        files += hub.local_files(model.repos[0], model.revision)
        files += [path for repo in model.repos[1:] for path in hub.local_files(repo, None)]
    return "".join(sorted({f"{path.absolute()}\n" for path in files if path.is_file()}))


def operator_libraries(script: torch.jit.ScriptModule) -> bytes:
    """A line "OPERATOR PATH" for each operator of the script that a loaded library defines."""
    kinds = set(re.findall(r"(\w+::\w+)\(", str(script.inlined_graph)))
    custom = sorted(
        kind for kind in kinds if not kind.startswith(("aten::", "prim::", "quantized::"))
    )
    lines = []
    for library in sorted(torch.ops.loaded_libraries) if custom else ():
        with contextlib.suppress(OSError), Path(library).open("rb") as file:
            code = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            own = (
                kind
                for kind in custom
                if all(code.find(part.encode()) >= 0 for part in kind.split("::"))
            )
            lines += [os.fsencode(f"{kind} {library}\n") for kind in own]
    return b"".join(lines)


@contextlib.contextmanager
def never_reading(outputs: Sequence[Path]) -> Iterator[None]:
    """Fails at its end if any of these files has been opened, as by the model's own code."""
    existing = [path for path in outputs if path.exists()]
    read: list[Path] = []

    def notice(file: object) -> None:
        with contextlib.suppress(OSError, ValueError):
            if isinstance(file, str | bytes | os.PathLike):
                read.extend(path for path in existing if path.samefile(os.fsdecode(file)))

    # This one opens its file in C++.
    def load(file: object, *args: Any, **kwargs: Any) -> object:
        notice(file)
        return original(file, *args, **kwargs)

    original: Any = torch.jit.load
    if existing:
        sys.addaudithook(lambda event, arguments: notice(arguments[0]) if event == "open" else None)
    with mock.patch.object(torch.jit, "load", load):
        yield
    if read:
        raise ExportError(
            f"this would overwrite {read[0]}, which the model reads; name another file with -o"
        )
