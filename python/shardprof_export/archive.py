"""Writes a model's file and those beside it, each whole or not at all."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardprof_export import dependencies
from shardprof_export.errors import ExportError, UntraceableError, size_text, summarise
from shardprof_export.weights import Weights

MANIFEST_FILE = "manifest.json"
METADATA_FILE = "shardprof.json"
LIBRARIES_FILE = "shardprof_libraries"
REFERENCES_FILE = "shardprof_references"
# These two are records of a layer that is no TorchScript.
DESCRIPTION = "shardprof/layer.json"
WEIGHT = "shardprof/weights/{}"

# Generous for the code and debug records, which take under 1 MB for ViT-B.
_CODE_BYTES = 8 << 20


def _unwritable(path: Path, error: Exception) -> ExportError:
    cause = getattr(error, "strerror", None) or summarise(error)
    return ExportError(f"cannot write {path}: {cause}; choose a writable place with enough space")


def check_writable(path: Path) -> None:
    """Fails now on what would otherwise fail after a long download."""
    try:
        if path.is_dir():
            raise ExportError(f"cannot write {path}: it is a folder; give a file name")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise _unwritable(path, error) from error


def _bytes_for(module: torch.nn.Module) -> int:
    weights = (*module.parameters(), *module.buffers())
    return _CODE_BYTES + sum(tensor.nbytes for tensor in weights if tensor.layout == torch.strided)


def check_room(module: torch.nn.Module, path: Path) -> None:
    """For a file with all its weights."""
    check_room_for(_bytes_for(module), path)


def check_room_for(needed: int, path: Path) -> None:
    free = shutil.disk_usage(path.parent).free
    if needed > free:
        raise ExportError(
            f"the model needs {size_text(needed)} of disk, but {size_text(free)} is free there; "
            "make room, or give it to `profile -m`, which copies no checkpoint"
        )


def _try_room(module: torch.jit.ScriptModule, path: Path) -> None:
    """A write that fails inside torch.jit.save aborts the process, and a quota can make it."""
    check_room(module, path)
    with tempfile.TemporaryFile(dir=path.parent) as file:
        os.posix_fallocate(file.fileno(), 0, _bytes_for(module))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, and then renames it to `path`."""
    try:
        # An archive records the name that it was saved under, so only the folder's is random.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
            draft = Path(folder, "model.tmp")
            yield draft
            draft.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from error


def save(
    module: torch.jit.ScriptModule, metadata: Mapping[str, object], path: Path, weights: Weights
) -> None:
    """Saves `module` with `metadata` embedded, and with references in place of `weights`."""
    # A path in it need not be UTF-8, nor need `path`.
    text = os.fsencode(json.dumps(metadata, ensure_ascii=False)).decode(errors="replace")
    records: dict[str, str | bytes] = {METADATA_FILE: text}
    if libraries := dependencies.operator_libraries(module):
        records[LIBRARIES_FILE] = libraries
    if weights.sources:
        records[REFERENCES_FILE] = ""
    with replacing(path) as draft, weights.as_references(module):
        _try_room(module, path)
        try:
            module._c.save(os.fsencode(draft), _extra_files=records)
        except RuntimeError as error:
            if call := re.search(r"Could not export Python function call '(.*?)'", str(error)):
                raise UntraceableError(
                    f"the model calls {call[1]}, which runs only in Python",
                    "write it with torch's operators, or as a custom operator in C++",
                ) from error
            raise _unwritable(path, error) from error


def strides_of(tensor: torch.Tensor) -> list[int]:
    """Those that it is stored and compiled with. A stand-in's own may overlap."""
    has_channels_last = tensor.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if has_channels_last else torch.contiguous_format
    layout = torch.contiguous_format if tensor.is_contiguous() else layout
    return list(torch.empty(tensor.shape, device="meta", memory_format=layout).stride())


def save_layer(
    path: Path,
    description: Mapping[str, object],
    records: Mapping[str, str | bytes],
    tensors: Sequence[torch.Tensor],
    weights: Weights,
) -> None:
    """Writes a layer that is no TorchScript, as docs/formats.md describes it."""
    check_room_for(sum(one.nbytes for one in tensors if one not in weights.sources), path)
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:

        def add(name: str, content: Any) -> None:
            archive.writestr(zipfile.ZipInfo(f"layer/{name}"), content)  # It has no date.

        add("archive_format", "pt2")
        add(".data/version", "6\n")
        add(DESCRIPTION, json.dumps(description))
        for name, content in records.items():
            add(name, content)
        for number, tensor in enumerate(tensors):
            if (stored := weights.reference_to(tensor)) is None:
                dense = tensor.new_empty_strided(tensor.shape, strides_of(tensor), device="cpu")
                stored = dense.copy_(tensor.detach()).as_strided((tensor.numel(),), (1,))
            add(WEIGHT.format(number), stored.view(torch.uint8).numpy().data)


def read_record(path: Path | str, name: str) -> bytes:
    """Of a layer that `save_layer` wrote."""
    with zipfile.ZipFile(path) as archive:
        return archive.read(root_of(archive) + name)


def root_of(archive: zipfile.ZipFile) -> str:
    """A worker's copy of a layer has its records under the name that it was saved as."""
    return archive.namelist()[0].partition("/")[0] + "/"


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


def layer_name(number: int, extension: str) -> str:
    return f"layer_{number:03}{extension}"


def save_manifest(described: Mapping[str, object], folder: Path) -> None:
    # A path in it need not be UTF-8.
    content = os.fsencode(json.dumps(described, ensure_ascii=False)).decode(errors="replace")
    (folder / MANIFEST_FILE).write_text(content, "utf-8")
