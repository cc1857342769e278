"""Reads a preset. The format is described in configs/models/README.md."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from shardprof_export.errors import ExportError


@dataclass(frozen=True)
class FloatInput:
    """A floating-point tensor, such as an image."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TokenInput:
    """A sequence of token ids."""

    name: str
    tokens: int


@dataclass(frozen=True)
class Checkpoint:
    """Where the pretrained weights are, and how they differ from the model."""

    repo: str
    config: dict[str, Any]
    rename: dict[str, str]
    missing_head: str | None


@dataclass(frozen=True)
class Preset:
    """One file of configs/models."""

    name: str
    model_class: str
    config: dict[str, Any]
    checkpoint: Checkpoint
    inputs: tuple[FloatInput | TokenInput, ...]
    output: str
    blocks: str
    block_cuts: tuple[str, ...]


def shipped(file_name: str = "") -> Path:
    """The folder of the presets that come with the exporter, or a file in it."""
    return Path(__file__).parents[2] / "configs" / "models" / file_name


def shipped_names() -> list[str]:
    return [read(path).name for path in sorted(shipped().glob("*.yml"))]


def read(path: Path) -> Preset:
    """Reads and checks the preset at `path`."""
    try:
        return _parse_preset(yaml.safe_load(path.read_text(encoding="utf-8")))
    except OSError as error:
        raise ExportError(
            f"cannot read the preset {path}: {error.strerror}; give a file from configs/models"
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ExportError(
            f"{path} is not a valid preset: {cause}; see configs/models/README.md"
        ) from error


def _fields(
    node: object, what: str, required: dict[str, type], optional: dict[str, type]
) -> dict[str, Any]:
    """`node` as a mapping that has the given keys and types, and no others."""
    if not isinstance(node, dict):
        raise ValueError(f"{what} must be a mapping")
    types = required | optional
    for key, value in node.items():
        if key not in types:
            raise ValueError(f"{what} has the unknown key `{key}`")
        if not isinstance(value, types[key]):
            raise ValueError(f"`{key}` must be of type {types[key].__name__}")
    for key in required:
        if key not in node:
            raise ValueError(f"{what} lacks the key `{key}`")
    return node


def _parse_input(node: object) -> FloatInput | TokenInput:
    fields = _fields(node, "an input", {"name": str}, {"shape": list, "tokens": int})
    name = fields["name"]
    if ("shape" in fields) == ("tokens" in fields):
        raise ValueError(f"the input `{name}` needs either `shape` or `tokens`")
    sizes = tuple(fields["shape"]) if "shape" in fields else (fields["tokens"],)
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"the sizes of the input `{name}` must be positive integers")
    return FloatInput(name, sizes) if "shape" in fields else TokenInput(name, sizes[0])


def _parse_checkpoint(node: object, name: str) -> Checkpoint:
    optional: dict[str, type] = {"repo": str, "config": dict, "rename": dict, "missing_head": str}
    fields = _fields(node, "`checkpoint`", {}, optional)
    return Checkpoint(
        repo=fields.get("repo", name),
        config=fields.get("config", {}),
        rename=fields.get("rename", {}),
        missing_head=fields.get("missing_head"),
    )


def _parse_preset(node: object) -> Preset:
    required: dict[str, type] = {
        "name": str,
        "class": str,
        "config": dict,
        "inputs": list,
        "output": str,
        "blocks": str,
        "block_cuts": list,
    }
    fields = _fields(node, "the file", required, {"aliases": list, "checkpoint": dict})
    return Preset(
        name=fields["name"],
        model_class=fields["class"],
        config=fields["config"],
        checkpoint=_parse_checkpoint(fields.get("checkpoint", {}), fields["name"]),
        inputs=tuple(_parse_input(item) for item in fields["inputs"]),
        output=fields["output"],
        blocks=fields["blocks"],
        block_cuts=tuple(fields["block_cuts"]),
    )
