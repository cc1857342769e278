"""Runs a model's eager layers in this process, each stage on a model that has only its weights."""

import contextvars
import io
import json
import zipfile
from itertools import pairwise

import torch

from shardprof_export.archive import dtype_named
from shardprof_export.eager import generation, templates, worker
from shardprof_export.model import Model
from shardprof_export.options import Options


def export(module, folder, repos=(), **options):
    """Returns the manifest."""
    folder.mkdir()
    model = Model(type(module).__name__, module, (), module, repos=repos, is_plain=True)
    return generation.save(model, Options(generation=True, runtime="eager", **options), folder)


class Stage:
    """It makes the calls that the worker's library does."""

    def __init__(self, files, *, is_trusted=False):
        # A worker sets variables for its whole process, which must not reach other tests.
        self.server = contextvars.copy_context().run(
            worker._Server, str(files[0]), lambda: None, is_trusted=is_trusted
        )
        weights, self.trained = {}, []
        for file in files:
            with zipfile.ZipFile(io.BytesIO(file.read_bytes())) as archive:
                described = json.loads(archive.read("layer/shardprof/layer.json"))
                self.trained += described["trained"]
                for number, one in enumerate(described["weights"]):
                    stored = bytearray(archive.read(f"layer/shardprof/weights/{number}"))
                    dtype = dtype_named(one["dtype"])
                    flat = torch.frombuffer(stored, dtype=dtype) if stored else torch.empty(0)
                    weights[one["name"]] = flat.as_strided(one["shape"], one["strides"])
        listed = {
            "names": list(weights),
            "trained": self.trained,
            "files": [[*bytes(f)] for f in files],
        }
        self.call("load", list(weights.values()), listed)

    def call(self, method, tensors, *numbers, copies=True, trains=False):
        with torch.set_grad_enabled(trains):
            failure, result = self.server.call(json.dumps([method, 0, *numbers]), tensors)
        assert not failure, failure
        return [tensor.clone() for tensor in result] if copies else result


def stages_of(manifest, folder, count):
    files = [folder / layer["file"] for layer in manifest["layers"]]
    bounds = [round(index * len(files) / count) for index in range(count + 1)]
    return [Stage(files[first:end]) for first, end in pairwise(bounds)]


def generate(stages, prompts, count):
    """Each user's greedy tokens. The users have a prefill each, and then go on as one batch."""

    def through(method, ids, *numbers):
        values = [ids]
        for stage in stages:
            values = stage.call(method, values, *numbers)
        return values[0].argmax(-1, keepdim=True)

    picked = [torch.cat([through("prefill", torch.tensor([p]), n) for n, p in enumerate(prompts)])]
    while len(picked) < count:
        picked.append(through("decode", picked[-1], 0, len(prompts[0]) + len(picked)))
    return torch.cat(picked, dim=1).tolist()


def storage_bytes(tensors):
    storages = {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}
    return sum(storages.values())


def cache_bytes(cache):
    """The memory behind a cache of transformers, but for its scalars."""
    return storage_bytes(one for _, one in templates.tensors_in(cache) if one.dim() > 1)


def listed_cache_bytes(manifest, context):
    """What the manifest says that one user's cache takes."""
    total = 0
    for cache in (layer["cache"] for layer in manifest["layers"]):
        total += cache.get("state_bytes", 0)
        for spec in cache["tensors"]:
            sizes = {"batch": 1, "context": min(context, cache.get("window", context))}
            shape = torch.Size(sizes.get(size, size) for size in spec["shape"])
            total += shape.numel() * dtype_named(spec["dtype"]).itemsize
    return total
