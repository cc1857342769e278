"""Weights that torch.hub downloads from a plain address."""

import contextlib
import pickle
import socket
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlparse

import torch

from shardprof_export.errors import ExportError, summarise

_TIMEOUT_S = 15


def cached_path(url: str) -> Path:
    return Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)


@contextlib.contextmanager
def access(name: str) -> Iterator[None]:
    """Surrounds the download, which has no timeout of its own, and explains its failure."""
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_S)
    try:
        yield
    except OSError as error:
        raise ExportError(
            f"cannot download the weights of {name} ({getattr(error, 'reason', error)}); "
            "check the network, or use --random-weights, which needs no download"
        ) from error
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ExportError(
            f"cannot load the weights of {name} ({summarise(error)}); delete them from "
            f"{cached_path('')}, or use --random-weights"
        ) from error
    finally:
        socket.setdefaulttimeout(previous)
