"""Failures that the user can act on, and remarks that they should see."""

import contextlib
import difflib
import importlib
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

EAGER_ADVICE = "profile it with -m and --runtime eager"


class ExportError(Exception):
    """Its message gives the cause and the fix, and is all that the user sees."""


class UsageError(ExportError):
    """The flags ask for something that this model cannot do."""


class UntraceableError(ExportError):
    """A trace cannot do what the model does, though the model's own Python may be measured."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause}; {EAGER_ADVICE}" + (f", or {fix}" if fix else ""))
        self.cause = cause


def does_not_generate(name: str, what_it_is: str) -> UsageError:
    return UsageError(
        f"{name} does not generate text, as it is {what_it_is}; leave out -p to profile its "
        "forward pass"
    )


def summarise(error: BaseException) -> str:
    """The telling line of a library's error, which is often a page long."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    # TorchScript puts the cause after a traceback of its own.
    line = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    return line.removeprefix("RuntimeError: ").rstrip(".: ")


def size_text(size_bytes: float) -> str:
    units = {"TB": 1e12, "GB": 1e9, "MB": 1e6}
    unit = next((name for name, size in units.items() if size_bytes >= 0.9995 * size), "MB")
    return f"{size_bytes / units[unit]:.3g} {unit}"


def is_users_file(name: str) -> bool:
    """Whether that source file is neither installed nor part of the exporter."""
    path = Path(name)
    return (
        path.is_file()
        and {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        and not path.is_relative_to(sysconfig.get_path("stdlib"))
        and not path.is_relative_to(Path(__file__).parent)
    )


def describe(error: BaseException) -> str:
    """The error's type and summary, and the line of the user's code that it came through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users_file(f.filename)]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {summarise(error)}"


def may_be_of_inputs(error: BaseException) -> bool:
    """Whether inputs of other shapes or types could mend it."""
    words = (
        r"shape|\bsizes?\b|\bdim|channel|dtype|(scalar|input|result) ?type|indices|unpack|height"
        r"|index.* out of|\d-?D\b"
    )
    return isinstance(error, RuntimeError | ValueError | IndexError | AssertionError) and bool(
        re.search(words, summarise(error), re.IGNORECASE)
    )


def nearest(name: str, names: Iterable[str], cutoff: float = 0.0) -> str:
    """Up to three of `names` that resemble `name`, as a list to print."""
    by_lower = {other.lower(): other for other in names}
    found = difflib.get_close_matches(name.lower(), by_lower, cutoff=cutoff)
    return ", ".join(by_lower[other] for other in found)


def require(*packages: str) -> None:
    """Makes a missing package a message and not a traceback."""
    for package in packages:
        try:
            importlib.import_module(package)
        except (ImportError, OSError) as error:
            name = {"PIL": "pillow", "yaml": "pyyaml"}.get(package, package.partition(".")[0])
            raise ExportError(
                f"{sys.executable} cannot import {package} ({summarise(error)}); install it with "
                f"`{sys.executable} -m pip install {name}`"
            ) from error


_recorded: ContextVar[list[str]] = ContextVar("warnings")


def say(line: str) -> None:
    erase_status = "\r\x1b[K" if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else ""
    print(erase_status + line, file=sys.stderr)


def note(text: str) -> None:
    say(f"note: {text}")


def warn(text: str) -> None:
    if (recorded := _recorded.get(None)) is None:
        say(f"warning: {text}")
    else:
        recorded.append(text)


@contextlib.contextmanager
def recording_warnings(*, show: bool) -> Iterator[list[str]]:
    """Collects them for the file, which repeats them to whoever uses it. A failure shows them."""
    warnings: list[str] = []
    token = _recorded.set(warnings)
    try:
        yield warnings
    except Exception as error:
        show = show or not isinstance(error, UntraceableError)  # They would be of the trace.
        raise
    finally:
        _recorded.reset(token)
        for text in warnings if show else ():
            warn(text)
