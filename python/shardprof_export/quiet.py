"""Keeps the libraries' chatter off the user's terminal."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

from huggingface_hub.utils import logging as hub_logging
from huggingface_hub.utils.tqdm import enable_progress_bars
from transformers.utils import logging as transformers_logging


@contextlib.contextmanager
def libraries() -> Iterator[None]:
    """Silences warnings, load reports and progress bars, except for downloads on a terminal."""
    transformers_logging.set_verbosity_error()
    hub_logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        transformers_logging.disable_progress_bar()  # This turns off the hub's bars too.
        if sys.stderr.isatty():
            enable_progress_bars()
        yield
