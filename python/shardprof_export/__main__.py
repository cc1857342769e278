"""Entry point of `python -m shardprof_export`."""

import gc
import sys

from shardprof_export.cli import main

# Imports make a million objects that all stay, and each search for garbage would visit them.
gc.set_threshold(50_000)
status = main(sys.argv[1:])
gc.freeze()  # Python would otherwise search all of PyTorch's objects for garbage as it exits.
sys.exit(status)
