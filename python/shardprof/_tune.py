"""Choosing a model's file and its flags."""

import json
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

from shardprof._program import Error, UsageError, flag_words, run
from shardprof._results import Row


@dataclass(frozen=True)
class Tuning:
    """What `tune` has found. docs/formats.md describes the keys."""

    files: list[Row]
    """One for each GGUF file, the smallest first."""
    recommended: Row | None
    """None for a model of transformers."""
    device_map: dict[str, int | str] | None
    """Only for a model of transformers."""
    data: dict[str, Any] = field(repr=False)
    """All that `tune --format json` prints."""


def tune(*models: str | os.PathLike[str], **flags: object) -> Tuning:
    """Measures this machine for those models. A file that fails among others is only a warning."""
    if "format" in flags:
        raise UsageError("a tuning has what every format prints; leave out format")
    try:
        output = run("tune", *flag_words({**flags, "format": "json"}), "--", *models)
    except Error as error:
        if not error.output:
            raise
        warnings.warn(str(error), stacklevel=2)
        output = error.output
    data = json.loads(output)
    files = [Row(file) for file in data.get("files", ())]
    return Tuning(
        files, files[data["recommended"]] if files else None, data.get("device_map"), data
    )
