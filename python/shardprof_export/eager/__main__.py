"""The orchestrator starts a worker so: LIBRARY LAYER_FILE RANK MEETING [--trust-remote-code]."""

import ctypes
import sys
from pathlib import Path

from shardprof_export import openmp
from shardprof_export.errors import ExportError, require

library = Path(sys.argv[1])
# A wheel brings a newer one than the system's, which importing PyTorch would load.
if (own := library.parent.parent / "lib/libstdc++.so.6").exists():
    ctypes.CDLL(str(own))
openmp.unregister()
try:
    require("numpy", "torch")
except ExportError as error:
    sys.exit(str(error))

from shardprof_export.eager import calls, worker  # noqa: E402 (it needs those packages)

calls.keep_seeds_apart()
meeting = (int(sys.argv[3]), sys.argv[4]) if sys.argv[4] else None
worker.serve(library, sys.argv[2], meeting, is_trusted="--trust-remote-code" in sys.argv[5:])
