"""The command line, as the orchestrator uses it.

stdout is reserved for the outcome: empty on success (exit 0), or one line with the cause and the
fix (exit 1, or 2 for wrong usage). Everything else goes to stderr, which the user sees.
"""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from shardprof_export import environment, openmp
from shardprof_export.errors import ExportError, UsageError, describe, require


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ExportError(f"{message}; see `{self.prog} --help`")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="python -m shardprof_export", description="Trace or export a model.")
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--preset", type=Path, help="a file from configs/models")
    model.add_argument("--source", help="any other model; see docs/models.md")
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, help="the file to write")
    add("--runtime", choices=("auto", "torchscript", "eager", "aoti"), default="torchscript")
    add("--eager-output", type=Path, metavar="DIR", help="receives the layers if they are eager")
    add("--accelerated", action="store_true", help="the layers are to run on a GPU")
    add("--images", type=int, default=0, metavar="N", help="for generation, pictures in a prompt")
    add("--tensor-parallel", type=int, default=1, metavar="N", help="one rank's share; for eager")
    add("--image-size", metavar="H,W", help="of a picture, in pixels")
    add("--cut-with", metavar="WORKER", help="chooses the cuts; for aoti, -o is then a folder")
    add("--at", action="append", default=[], metavar="MODULE", help="with that, cut before it")
    add("--granularity", choices=("block", "sublayer"), help="with that, where else to cut")
    add("--list", action="store_true", help="with that, write only a list of modules to -o")
    add("--generation", action="store_true", help="write a decoder's layers into the folder -o")
    add("--train", action="store_true", help="in training mode, with frozen weights kept so")
    add("--context", type=int, default=0, metavar="N", help="fail early if it has fewer positions")
    add("--random-weights", action="store_true", help="seeded; downloads no weights")
    add(
        "--references", action="store_true", help="in place of weights, as a large model always has"
    )
    add("--seq-len", type=int, metavar="N", help="tokens a sample, for text models")
    add("--batch-size", type=int, metavar="N", help="to trace at, for a model that bakes it in")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="of weights and inputs")
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")
    add("--shape", action="append", default=[], help="of one input, without the batch")
    add("--inputs", type=Path, metavar="FILE", help="real inputs, in place of --shape")
    add("--revision", help="branch, tag or commit on the Hugging Face hub")
    add("--text", type=Path, metavar="FILE", help="sentences to tokenise, one a line")
    add("--inputs-output", type=Path, metavar="FILE", help="the .npz to write their tokens to")
    add("--dependencies", type=Path, metavar="FILE", help="receives the paths that were used")
    add("--compare", type=Path, metavar="DIR", help="with a pipeline's outputs; exports nothing")
    add("--only-record-warnings", action="store_true", help="in the file; do not print them")
    add("--will-replace", action="append", default=[], type=Path, help="fail if it is read")
    args = parser.parse_args(argv)
    if (args.text is None) != (args.inputs_output is None):
        parser.error("--text and --inputs-output go together")
    return args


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


def _run(args: argparse.Namespace) -> None:
    openmp.unregister()
    require("numpy", "torch")
    # Imported late, so that a missing package is a message and not a traceback.
    from shardprof_export import compiled, export, torchscript  # noqa: PLC0415

    if args.trust_remote_code:
        environment.add_packages()
    torchscript.offer_to_models()
    with compiled.never_compiling():
        export.run(args)


def _report(line: str) -> None:
    """As bytes, since a path in it need not be text."""
    sys.stdout.buffer.write(os.fsencode(line) + b"\n")
    sys.stdout.flush()


def main(argv: Sequence[str]) -> int:
    """Runs one export and returns the exit status."""
    return reporting(lambda: _parse(argv), _run)


def reporting(
    parse: Callable[[], argparse.Namespace], run: Callable[[argparse.Namespace], None]
) -> int:
    """Gives the outcome on stdout, and returns the exit status."""
    try:
        args = parse()
        with _stdout_to_stderr():
            run(args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ExportError as error:
        _report(" ".join(str(error).splitlines()) + environment.advice_for(error))
        return 2 if isinstance(error, UsageError) else 1
    except Exception as error:  # noqa: BLE001 (a model's code can raise anything)
        _report(
            f"export failed with {describe(error)}; check the model, and that its library "
            f"supports this version of torch{environment.advice_for(error)}"
        )
        return 1
    return 0
