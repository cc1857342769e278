"""Keeps a killed export from leaving a file in /dev/shm."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path


def unregister() -> None:
    """LLVM's OpenMP records itself there when it starts, and tidies up only on a normal exit.

    Starting it now, before torch would, lets the record be removed at once. Only conda's builds of
    torch use this runtime.
    """
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(Path(sys.prefix, "lib/libomp.so"))).omp_get_max_active_levels()
        Path(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}").unlink()
