"""Offers the packages of an activated virtual or conda environment to the user's own code.

The exporter stays in its own Python, whose PyTorch must suit the worker. So the activated
environment only adds the packages that this Python lacks.
"""

import os
import site
import sys
from importlib import metadata
from pathlib import Path

from shardprof_export.errors import ExportError


def _activated() -> Path | None:
    """None if there is no such environment, or if it is the one that runs the exporter."""
    prefix = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    return Path(prefix) if prefix and Path(prefix).resolve() != Path(sys.prefix).resolve() else None


def _packages() -> Path | None:
    """Its folder of packages, unless those are for another version of Python."""
    prefix = _activated()
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    folder = prefix / "lib" / version / "site-packages" if prefix else None
    return folder if folder and folder.is_dir() else None


def add_packages() -> None:
    if folder := _packages():
        site.addsitedir(str(folder))


def _other_python() -> str:
    prefix = _activated()
    if prefix is None:
        return "set SHARDPROF_PYTHON to a Python that has what the model needs"
    return f"set SHARDPROF_PYTHON to {prefix / 'bin/python'}, the activated environment's Python"


def advice_for(error: BaseException | None) -> str:
    """The end of the message for a failure that a package's import has caused. Else it is empty."""
    while error is not None and not isinstance(error, ImportError):
        error = error.__cause__
    return f"; or {_other_python()}" if error else ""


def check_libraries(classes: set[type]) -> None:
    """Refuses a model of these classes if the activated environment would build another one."""
    prefix = _activated()
    folders = [str(path) for path in prefix.glob("lib/python3*/site-packages")] if prefix else []
    packages = {one.__module__.partition(".")[0] for one in classes} - {"torch"}
    if not folders or not packages:
        return
    owners = metadata.packages_distributions()
    for name in sorted({name for package in packages for name in owners.get(package, ())}):
        theirs = next(iter(metadata.distributions(name=name, path=folders)), None)
        if theirs is not None and theirs.version != metadata.version(name):
            raise ExportError(
                f"the model's code would come from {name} {metadata.version(name)} of "
                f"{sys.executable}, but you have activated {name} {theirs.version}; "
                f"{_other_python()}, or deactivate that environment"
            )
