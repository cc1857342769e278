"""A Hugging Face name or folder: a model of transformers, timm or diffusers, or an adapter."""

# ruff: noqa: PLC0415 (only one of the libraries is needed)

from pathlib import Path
from typing import Any

from shardprof_export import preset
from shardprof_export.errors import ExportError, nearest, require
from shardprof_export.hf import hub
from shardprof_export.model import Model
from shardprof_export.options import Options

# High, or any unknown name would be taken for a mistyped preset.
_RESEMBLANCE = 0.7


def load(repo: str, options: Options) -> Model:
    if Path(repo).is_dir():
        options.refuse_revision(repo)
    elif not hub.is_name(repo):
        raise ExportError(
            f"{repo} is neither a folder nor a name on the Hugging Face hub; check the path"
        )
    with hub.access(repo, _way_out(repo), options.revision):
        adapter = hub.read_optional_json(repo, hub.ADAPTER_CONFIG_FILE, options.revision)
        config, pipeline = ({}, {}) if adapter else _read_configs(repo, options.revision)
    if adapter:
        require("transformers")
        from shardprof_export.sources import adapted_model

        return adapted_model.load(repo, adapter, options)
    if pipeline or _is_of_diffusers(config):
        options.refuse_generation(repo)
        require("diffusers")
        from shardprof_export.sources import diffusers_model

        return diffusers_model.load(repo, config, pipeline, options)
    if "architecture" in config and "model_type" not in config:
        options.refuse_generation(repo)
        require("timm")
        from shardprof_export.sources import timm_model

        return timm_model.load_repository(repo, config, options)
    require("transformers")
    from shardprof_export.sources import transformers_model

    return transformers_model.load(repo, config, options)


def _way_out(repo: str) -> str:
    """What to do if its configuration cannot be read."""
    if Path(repo).is_dir():
        return "save the model again"
    if similar := nearest(repo, preset.shipped_names(), _RESEMBLANCE):
        return f"use one of the nearest presets: {similar}"
    if "/" in repo:
        return "give a folder with its config.json, which is enough for --random-weights"
    return f"name its library, as in timm:{repo} or torchvision:{repo}"


def _is_of_diffusers(config: dict[str, Any]) -> bool:
    is_claimed = "model_type" in config or "architecture" in config
    return "_class_name" in config and ("_diffusers_version" in config or not is_claimed)


def _read_configs(repo: str, revision: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's config, and the index of a pipeline of diffusers. One of them may be empty."""
    config = hub.read_optional_json(repo, hub.CONFIG_FILE, revision)
    is_claimed = "model_type" in config or "architecture" in config
    if not is_claimed and (pipeline := hub.read_optional_json(repo, hub.PIPELINE_FILE, revision)):
        return config, pipeline
    if Path(repo).is_dir() and not Path(repo, hub.CONFIG_FILE).is_file():
        raise ExportError(
            f"the folder {repo} has no {hub.CONFIG_FILE}; give one written by "
            "save_pretrained, or give a folder of layer files to profile -M"
        )
    return config or hub.read_json(repo, hub.CONFIG_FILE, revision), {}
