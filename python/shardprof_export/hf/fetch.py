"""`LINK REPOSITORY COMMIT FILE...` downloads those files of a checkpoint, or prints why not."""

import sys
from pathlib import Path

from shardprof_export.errors import ExportError
from shardprof_export.hf import hub

if __name__ == "__main__":
    link, repo, commit, *names = sys.argv[1:]
    try:
        with hub.access(repo, hub.NO_WEIGHTS):
            folder = hub.fetch_weights(repo, names, commit)[0].parents[names[0].count("/")]
    except ExportError as error:
        print(error)
        sys.exit(1)
    if Path(link).resolve() != folder.resolve():  # The hub's cache has moved.
        Path(link).unlink(missing_ok=True)
        Path(link).symlink_to(folder)
