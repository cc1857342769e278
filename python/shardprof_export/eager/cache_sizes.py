"""Turns the template of a library's cache into the sizes that plans count with."""

import math
from collections.abc import Sequence
from typing import Any

from shardprof_export.archive import dtype_named
from shardprof_export.eager import conversation, templates
from shardprof_export.eager.templates import Path, Template


def limit_to_windows(template: Template) -> None:
    """The probes are too short to reach a window, before which the library keeps one token less."""
    parts = dict(template.get("parts", ())) if isinstance(template, dict) else {}
    for part in parts.values():
        limit_to_windows(part)
    window = parts.get("sliding_window")
    for name in ("keys", "values") if isinstance(window, int) else ():
        for size in (parts.get(name) or {}).get("shape", ()):
            if isinstance(size, dict) and size["of"] == "context":
                size["most"] = window - 1  # type: ignore[operator]


def entry_for(tensors: Sequence[tuple[Path, Template]]) -> dict[str, Any]:
    """As a manifest has it. Of several windows in one layer, the shorter ones count as full."""
    parts = []
    for path, template in tensors:
        shape = list(template["shape"])
        del shape[conversation.batch_dim(shape)]
        terms = [size for size in shape if isinstance(size, dict)]
        if len(terms) > 1 or any(term["times"] != 1 for term in terms):
            raise templates.IndescribableError("it grows faster than the context")
        width = math.prod(size for size in shape if isinstance(size, int))
        width *= dtype_named(template["dtype"]).itemsize
        shape = ["batch", *("context" if isinstance(size, dict) else size for size in shape)]
        spec = {"name": str(path[-1]), "dtype": template["dtype"], "shape": shape}
        parts.append((spec, width, terms[0] if terms else None))
    limits = [term["most"] for _, _, term in parts if term]
    longest = None if None in limits else max(limits, default=None)
    has_answer = any(term and term["of"] == "answer" for _, _, term in parts)
    growing, state_bytes = [], 0
    shorter = [most + 1 for most in limits if most != longest]
    for spec, width, term in parts:
        if term is None or term["most"] != longest:
            state_bytes += width * (term["most"] + 1 if term else 1)
            continue
        state_bytes += width * max(term["plus"], 0)
        # What attends to a prompt and what attends to its answer make up one context together.
        if term["of"] != "prompt" or not has_answer:
            growing.append(spec)
    sizes = {"window": longest and longest + 1, "state_bytes": state_bytes}
    sizes["state_window"] = min(shorter, default=0)
    return {"tensors": growing, **{key: size for key, size in sizes.items() if size}}
