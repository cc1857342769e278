"""Entry point of `python -m shardprof_export`."""

import sys

from shardprof_export.cli import main

sys.exit(main(sys.argv[1:]))
