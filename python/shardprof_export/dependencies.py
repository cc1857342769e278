"""Lists the files that an export depends on, for the orchestrator's cache."""

import sys
from collections.abc import Iterator
from pathlib import Path

from shardprof_export.model import Model

_LIBRARIES = ("torch", "transformers", "tokenizers", "timm", "torchvision")


def _version_files(library: str) -> Iterator[Path]:
    location = getattr(sys.modules.get(library), "__file__", None)
    if location is not None:
        package = Path(location).parent
        # A library that runs from its sources has only the first two.
        yield Path(location)
        yield from package.glob("version.py")
        yield from package.parent.glob(f"{library}-*.dist-info/METADATA")


def listing(model: Model) -> str:
    """One absolute path a line. Links stay unresolved: removing one changes the result too."""
    files = [*model.files, *(path for library in _LIBRARIES for path in _version_files(library))]
    if model.repos:
        from shardprof_export.hf import hub  # noqa: PLC0415 (other sources do not need it)

        files += [path for repo in model.repos for path in hub.local_files(repo)]
    return "".join(sorted({f"{path.absolute()}\n" for path in files if path.is_file()}))
