"""Makes the installed programs independent of the toolchain: bundle.py TOOLCHAIN PREFIX."""

import json
import shutil
import subprocess
import sys
from pathlib import Path


def main(toolchain: Path, prefix: Path) -> None:
    def run(tool: str, *arguments: str | Path) -> str:
        return subprocess.check_output([toolchain / "bin" / tool, *arguments], text=True)

    def search_first(file: Path, folder: str) -> None:
        # Unlike a RUNPATH, an RPATH wins over LD_LIBRARY_PATH, which may have an older libstdc++.
        run("patchelf", "--force-rpath", "--set-rpath", folder, file)

    libraries = prefix / "lib"
    libraries.mkdir(exist_ok=True)
    # The worker for llama.cpp must bring no library into the user's program.
    waiting = [file for file in (prefix / "bin").iterdir() if "llama" not in file.name]
    for program in waiting:
        search_first(program, "$ORIGIN:$ORIGIN/../lib")
    while waiting:
        for name in run("patchelf", "--print-needed", waiting.pop()).split():
            if (toolchain / "lib" / name).exists() and not (libraries / name).exists():
                run("strip", "--strip-unneeded", "-o", libraries / name, toolchain / "lib" / name)
                search_first(libraries / name, "$ORIGIN")
                waiting.append(libraries / name)

    # Debian and Ubuntu give MPICH's library another name.
    mpich = prefix / "bin/shardprof-fleet-mpich"
    renamed = shutil.copy(mpich, f"{mpich}-debian")
    run("patchelf", "--replace-needed", "libmpi.so.12", "libmpich.so.12", renamed)

    for record in (toolchain / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text("utf-8"))
        licenses = Path(package["extracted_package_dir"], "info/licenses")
        if licenses.is_dir():
            shutil.copytree(licenses, prefix / "share/licenses" / package["name"])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
