"""Builds a model of timm, by its name or from a repository."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, is_model, list_models, list_pretrained

from shardprof_export import download, weights
from shardprof_export.errors import ExportError, nearest
from shardprof_export.hf import hub, shards, storage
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
        model = _build(label, name, repos, options, fixed_size=settings.fixed_input_size, **changes)
    return replace(model, files=files)


def load_repository(repo: str, config: Mapping[str, Any], options: Options) -> Model:
    address = f"local-dir:{repo}" if Path(repo).is_dir() else f"hf-hub:{repo}"
    address += f"@{options.revision}" if options.revision else ""
    fixed_size = config.get("pretrained_cfg", config).get("fixed_input_size", False)
    with hub.access(
        repo, "upgrade timm" if options.random_weights else hub.NO_WEIGHTS, options.revision
    ):
        return _build(repo, address, (repo,), options, fixed_size=fixed_size)


def _pretrained(
    create: Callable[[bool], torch.nn.Module], repos: tuple[str, ...], options: Options
) -> tuple[torch.nn.Module, weights.Weights]:
    """timm's checkpoints have the model's own names, unless it adapts them as it loads."""
    found = shards.find(repos[0], options.revision) if repos else None
    if found is None:
        return create(True), weights.Weights()
    recipes = {key: ((file, key),) for key, file in found.files.items()}
    bare = weights.skeleton(lambda: create(False))
    is_same = bare is not None and bare.state_dict().keys() == recipes.keys()
    if (
        bare is not None
        and is_same
        and weights.is_too_large(bare)
        and not found.gaps_for(bare, recipes).mismatched
    ):
        return bare, found.behind_skeleton(bare, recipes)
    module = create(True)
    return module, found.behind_loaded(module, recipes)


def _build(
    label: str,
    address: str,
    repos: tuple[str, ...],
    options: Options,
    *,
    fixed_size: bool,
    **changes: Any,
) -> Model:
    options.refuse_seq_len(label)
    if repos:
        options = storage.in_stored_type(options, repos[0])
    if fixed_size and options.shapes and len(options.shapes[0].sizes) == 3:
        changes["img_size"] = options.shapes[0].sizes[1:]  # timm resamples the position table.

    def create(pretrained: bool = False) -> torch.nn.Module:
        torch.manual_seed(SEED)
        module = timm.create_model(address, pretrained=pretrained, **changes)
        return cast(module.eval(), options.library_dtype)

    module, own = (
        weights.seeded(create) if options.random_weights else _pretrained(create, repos, options)
    )
    settings: Any = module.pretrained_cfg
    argument = next(iter(inspect.signature(module.forward).parameters))
    image = Input(argument, options.library_dtype, tuple(settings["input_size"]))
    return Model(label, module, options.reshape(label, [image]), module, repos=repos, weights=own)
