"""Keeps the libraries' chatter off the user's terminal."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def libraries(level: int = logging.WARNING) -> Iterator[None]:
    """Silences warnings, and reports up to that level."""
    before = logging.root.manager.disable
    logging.disable(level)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def transformers_progress() -> None:
    """Turns off progress bars, except for downloads on a terminal."""
    # Imported late, since they take seconds and most sources need neither.
    from huggingface_hub.utils.tqdm import enable_progress_bars  # noqa: PLC0415
    from transformers.utils.logging import disable_progress_bar  # noqa: PLC0415

    disable_progress_bar()  # This turns off the hub's bars too.
    if sys.stderr.isatty():
        enable_progress_bars()
