"""The command line, as the orchestrator uses it.

stdout is reserved for the outcome: empty on success (exit 0), or one line with the cause and the
fix (exit 1). Everything else goes to stderr, which the user sees.
"""

import argparse
import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from shardprof_export.errors import ExportError, summarise

_REQUIRED_PACKAGES = ("yaml", "torch", "transformers")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ExportError(f"{message}; see `{self.prog} --help`")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="python -m shardprof_export", description="Trace a model to TorchScript.")
    parser.add_argument("--preset", type=Path, required=True, help="a file from configs/models")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the file to write")
    parser.add_argument("--random-weights", action="store_true", help="seeded; needs no network")
    parser.add_argument("--seq-len", type=int, metavar="N", help="tokens a sample, for text models")
    return parser.parse_args(argv)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirects the descriptor as well as `sys.stdout`, since native code prints too."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def _require_packages() -> None:
    for package in _REQUIRED_PACKAGES:
        try:
            importlib.import_module(package)
        except (ImportError, OSError) as error:
            raise ExportError(
                f"{sys.executable} cannot import {package} ({summarise(error)}); run `make` to "
                "create the toolchain, or install torch, transformers and pyyaml for that Python"
            ) from error


def _run(args: argparse.Namespace) -> None:
    # Imported late, so that a missing package is a message and not a traceback.
    from shardprof_export import archive, huggingface, preset, quiet, trace  # noqa: PLC0415

    chosen = preset.read(args.preset)
    if args.seq_len is not None:
        chosen = chosen.with_seq_len(args.seq_len)
    archive.check_writable(args.output)
    with quiet.libraries():
        model = huggingface.load(chosen, random_weights=args.random_weights)
        archive.save(trace.trace(model), model.metadata(), args.output)


def main(argv: Sequence[str]) -> int:
    """Runs one export and returns the exit status."""
    try:
        args = _parse(argv)
        with _stdout_to_stderr():
            _require_packages()
            _run(args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ExportError as error:
        print(" ".join(str(error).splitlines()))
        return 1
    except Exception as error:  # noqa: BLE001 (a model's code can raise anything)
        print(
            f"export failed with {type(error).__name__}: {summarise(error)}; check the preset, and "
            "that torch and transformers have the versions in environment.yml"
        )
        return 1
    return 0
