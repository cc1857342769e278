"""Finds and starts the program that does the work."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

_PACKAGE = Path(__file__).resolve().parent


class Error(Exception):
    """A command failed. The message is the command's own."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output
        """What the command printed as its result all the same."""


class UsageError(Error, ValueError):
    """A command was given arguments that it does not take."""


def prefix() -> Path:
    """The folder that has the program in bin/: in a wheel, an installation or a checkout."""
    installed = (_PACKAGE / "../../../..").resolve()
    for folder in (_PACKAGE / "prefix", installed, _PACKAGE.parent.parent / "build"):
        if (folder / "share/shardprof").is_dir():
            return folder
    raise Error(f"the package in {_PACKAGE} has no programs; install the wheel, or run `make`")


def _environment() -> dict[str, str]:
    """Tells a wheel's programs which Python and which PyTorch they were installed beside."""
    if not (_PACKAGE / "prefix").is_dir():
        return dict(os.environ)
    torch = importlib.util.find_spec("torch")
    folder = str(Path(torch.origin).parent) if torch and torch.origin else ""
    return {"SHARDPROF_PYTHON": sys.executable, **os.environ, "SHARDPROF_TORCH": folder}


def flag_words(flags: Mapping[str, object]) -> list[str]:
    """None leaves a flag out. A list or a dict repeats it, and a tuple is one value with commas."""
    words: list[str] = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if name == "flash_attn" and isinstance(value, bool):
            words.append(f"{flag}={'on' if value else 'off'}")
        elif value is True:
            words.append(flag)
        elif isinstance(value, Mapping):
            words += (f"{flag}={key}={item}" for key, item in value.items())
        elif value is not None:
            for item in value if isinstance(value, list) else [value]:
                text = ",".join(map(str, item)) if isinstance(item, tuple) else str(item)
                words.append(f"{flag}={text}")
    return words


def _stop(process: subprocess.Popen[str]) -> None:
    """Lets it save what it has measured. Its workers end with it, either way."""
    try:
        process.send_signal(signal.SIGINT)
        print(process.communicate(timeout=10)[1], end="", file=sys.stderr)
    finally:
        process.kill()


def run(*words: str | os.PathLike[str], quietly: bool = False) -> str:
    """Returns what the command prints. Its warnings go to `sys.stderr`, and its progress too
    unless `quietly`."""
    errors = []
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape") as printed,
        subprocess.Popen(
            [prefix() / "bin/shardprof", *words],
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=subprocess.PIPE,
            env=_environment(),
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        try:
            for line in process.stderr or ():
                if line.startswith("error: "):
                    errors.append(line.removeprefix("error: ").rstrip())
                elif not quietly or line.startswith("warning: "):
                    print(line, end="", file=sys.stderr)
            status = process.wait()
        except BaseException:
            _stop(process)
            raise
        printed.seek(0)
        output = printed.read()
    if status == 0:
        return output
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    message = "\n".join(errors) or f"shardprof {words[0]} ended with status {status}"
    raise (UsageError if status == 2 else Error)(message, output)


def _become(*words: str) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    program = str(prefix() / "bin/shardprof")
    os.execve(program, [program, *words, *sys.argv[1:]], _environment())


def main() -> NoReturn:
    """The command `shardprof`."""
    _become()


def sched_pipeline() -> NoReturn:
    """The command that PipeEdge's runtime starts to get a plan."""
    _become("plan")
