"""Installs the packages of a conda environment that shardprof needs to run, in a new environment.

Usage: copy_environment.py SOURCE TARGET. They are the very same builds, so conda takes them from
its cache, and links them where it can.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = "libtorch libboost yaml yaml-cpp fmt libzip libzlib openssl openmpi libstdcxx"
EXPORTER = "python pytorch torchvision timm transformers peft pyyaml"


def needed_urls(source: Path) -> list[str]:
    """Of those packages that the environment has, and of all that they depend on."""
    records = [json.loads(path.read_text()) for path in source.glob("conda-meta/*.json")]
    left = {record["name"]: record for record in records}
    wanted = f"{LIBRARIES} {EXPORTER}".split()
    urls = []
    while wanted:
        if record := left.pop(wanted.pop(), None):
            urls.append(record["url"])
            wanted += [spec.split()[0] for spec in record["depends"]]
    return sorted(urls)


def main(source: Path, target: Path) -> None:
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        sys.exit(f"installing {target} needs micromamba, mamba or conda on PATH")
    listing = "\n".join(["@EXPLICIT", *needed_urls(source), ""])
    installed = target / "shardprof-packages.txt"
    if installed.exists() and installed.read_text() == listing:
        print(f"-- Up-to-date: {target}")
        return
    print(f"-- Installing: {target}", flush=True)
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        file.write(listing)
        file.flush()
        command = [conda, "create", "--yes", "--quiet", f"--prefix={target}", f"--file={file.name}"]
        if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode != 0:
            sys.exit(f"{conda} could not create {target}")
    installed.write_text(listing)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute())
