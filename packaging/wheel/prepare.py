"""Gathers what the wheel is built with: prepare.py SETTINGS_FILE.

The compiler and the libraries come from conda-forge, and the headers and libraries of each PyTorch
from pip's index, so the machine needs only Python. All of it stays in the user's cache. The file
that is written tells CMake where.
"""

import asyncio
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import rattler
import yaml

TORCH_VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
GLIBC = "2.28"
# The two binary interfaces that nearly every MPI has one of.
MPI_PACKAGES = {"openmpi": "openmpi=5", "mpich": "mpich=4"}

ENVIRONMENT = yaml.safe_load(Path(__file__).with_name("environment.yml").read_text("utf-8"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardprof-build")


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """The folder of that name, filled unless an earlier build did so to the end."""
    folder = CACHE / name
    if not (folder / ".ready").exists():
        print(f"preparing {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        fill(folder)
        (folder / ".ready").touch()
    return folder


def conda_prefix(name: str, specs: Sequence[str], *, alone: bool = False) -> Path:
    """`alone` leaves out all but the package called `name`."""

    async def install(folder: Path) -> None:
        oldest_system = rattler.GenericVirtualPackage(
            rattler.PackageName("__glibc"), rattler.Version(GLIBC), rattler.BuildString("0")
        )
        detected = (package.into_generic() for package in rattler.VirtualPackage.detect())
        system = [one for one in detected if one.name.normalized in {"__linux", "__unix"}]
        records = await rattler.solve(
            ENVIRONMENT["channels"][:1], specs, virtual_packages=[*system, oldest_system]
        )
        wanted = [one for one in records if not alone or one.name.normalized == name]
        await rattler.install(wanted, folder, show_progress=False)

    digest = hashlib.sha256(json.dumps([GLIBC, *specs]).encode()).hexdigest()[:12]
    return cached(f"{name}-{digest}", lambda folder: asyncio.run(install(folder)))


def unpacked_torch(version: str) -> Path:
    """The package `torch` of that minor version, with only what compiling and linking read."""

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as downloads:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.run([*download, "--dest", downloads, f"torch=={version}.*"], check=True)
            linked = [f"torch/lib/lib{name}.so" for name in ("c10", "torch", "torch_cpu")]
            with zipfile.ZipFile(next(Path(downloads).iterdir())) as wheel:
                headers = [name for name in wheel.namelist() if name.startswith("torch/include/")]
                wheel.extractall(folder, [*headers, *linked])

    return cached(f"torch-{version}", fill) / "torch"


def installed_torch() -> tuple[str, Path] | None:
    """The minor version and the folder of the PyTorch that pip is installing beside."""
    script = (
        "import importlib.metadata as m; d = m.distribution('torch');"
        "print(d.version); print(d.locate_file('torch'))"
    )
    # pip hides the environment from a build through PYTHONPATH, which -I ignores.
    found = subprocess.run(
        [sys.executable, "-I", "-c", script], capture_output=True, text=True, check=False
    )
    if found.returncode != 0:
        return None
    version, folder = found.stdout.splitlines()
    numbers = [int(part) for part in version.split(".")[:2]]
    # pip will replace an older one.
    is_supported = numbers >= [int(part) for part in TORCH_VERSIONS[0].split(".")]
    return (".".join(map(str, numbers)), Path(folder)) if is_supported else None


def torch_folders() -> dict[str, Path]:
    """By minor version: those asked for, else the installed one, else all that are supported."""
    asked = os.environ.get("SHARDPROF_TORCH_VERSIONS", "").replace(",", " ").split()
    if not asked and (installed := installed_torch()):
        return dict([installed])
    versions = TORCH_VERSIONS if asked in ([], ["all"]) else asked
    return {version: unpacked_torch(version) for version in versions}


def main(settings_file: str) -> None:
    sysroot = f"sysroot_linux-{'64' if platform.machine() == 'x86_64' else platform.machine()}"
    toolchain = conda_prefix("toolchain", [*ENVIRONMENT["dependencies"], f"{sysroot}={GLIBC}"])
    torches = torch_folders()
    mpis = {name: conda_prefix(name, [spec], alone=True) for name, spec in MPI_PACKAGES.items()}
    settings = {
        "wheel_toolchain": toolchain,
        "wheel_torch_versions": ";".join(torches),
        **{f"wheel_torch_{version}": folder for version, folder in torches.items()},
        **{f"wheel_{name}": folder for name, folder in mpis.items()},
    }
    lines = (f"set({name} [==[{value}]==])\n" for name, value in settings.items())
    Path(settings_file).write_text("".join(lines), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
