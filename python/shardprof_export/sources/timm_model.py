"""Builds a model of timm, by its name or from a repository."""

import contextlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, is_model, list_models, list_pretrained

from shardprof_export import download
from shardprof_export.errors import ExportError, nearest
from shardprof_export.hf import hub
from shardprof_export.model import SEED, Input, Model, cast
from shardprof_export.options import Options


def load(name: str, options: Options) -> Model:
    """`name` is an architecture, perhaps with the tag of its weights: `resnet50.a1_in1k`."""
    if name.startswith(("hf-hub:", "hf_hub:")):
        raise ExportError(f"give the repository without a prefix, as {name.partition(':')[2]}")
    settings = None
    with contextlib.suppress(RuntimeError):  # An unknown tag.
        settings = is_model(name) and (get_pretrained_cfg(name) or timm.models.PretrainedCfg())
    if not settings:
        known = list_pretrained() if "." in name else list_models()
        raise ExportError(f"timm has no model `{name}`; the nearest are {nearest(name, known)}")

    label = f"timm:{name}"
    if options.random_weights or not settings.hf_hub_id:
        options.refuse_revision(label)
    changes: dict[str, Any] = {}
    if options.revision:
        changes["pretrained_cfg_overlay"] = {
            "hf_hub_id": f"{settings.hf_hub_id}@{options.revision}"
        }
    access: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    repos: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    if not options.random_weights:
        if settings.hf_hub_id:
            access, repos = (
                hub.access(settings.hf_hub_id, hub.NO_DOWNLOAD, options.revision),
                (settings.hf_hub_id,),
            )
        elif isinstance(settings.url, str) and settings.url:
            access, files = download.access(label), (download.cached_path(settings.url),)
        else:
            raise ExportError(f"timm has no pretrained weights for {name}; {hub.NO_DOWNLOAD}")
    with access:
        module, inputs = _build(
            label, name, options, fixed_size=settings.fixed_input_size, **changes
        )
    return Model(label, module, inputs, module, repos=repos, files=files)


def load_repository(repo: str, config: Mapping[str, Any], options: Options) -> Model:
    address = f"local-dir:{repo}" if Path(repo).is_dir() else f"hf-hub:{repo}"
    address += f"@{options.revision}" if options.revision else ""
    fixed_size = config.get("pretrained_cfg", config).get("fixed_input_size", False)
    with hub.access(
        repo, "upgrade timm" if options.random_weights else hub.NO_WEIGHTS, options.revision
    ):
        module, inputs = _build(repo, address, options, fixed_size=fixed_size)
    return Model(repo, module, inputs, module, repos=(repo,))


def _build(
    label: str, address: str, options: Options, *, fixed_size: bool, **changes: Any
) -> tuple[torch.nn.Module, tuple[Input, ...]]:
    options.refuse_seq_len(label)
    if fixed_size and options.shapes and len(options.shapes[0].sizes) == 3:
        changes["img_size"] = options.shapes[0].sizes[1:]  # timm resamples the position table.
    torch.manual_seed(SEED)
    module = timm.create_model(address, pretrained=not options.random_weights, **changes)
    cast(module.eval(), options.library_dtype)
    settings: Any = module.pretrained_cfg
    argument = next(iter(inspect.signature(module.forward).parameters))
    image = Input(argument, options.library_dtype, tuple(settings["input_size"]))
    return module, options.reshape(label, [image])
