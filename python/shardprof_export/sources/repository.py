"""A Hugging Face name or folder, which holds a model of either transformers or timm."""

# ruff: noqa: PLC0415 (only one of the two libraries is needed)

from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils._validators import validate_repo_id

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
    config = _read_config(repo, options.revision)
    if "architecture" in config and "model_type" not in config:
        options.refuse_generation(repo)
        require("timm")
        from shardprof_export.sources import timm_model

        return timm_model.load_repository(repo, config, options)
    require("transformers")
    from shardprof_export.sources import transformers_model

    return transformers_model.load(repo, config, options)


def _read_config(repo: str, revision: str | None) -> dict[str, Any]:
    if Path(repo).is_dir():
        if not Path(repo, hub.CONFIG_FILE).is_file():
            raise ExportError(
                f"the folder {repo} has no {hub.CONFIG_FILE}; give one written by "
                "save_pretrained, or give a folder of layer files to profile -M"
            )
        way_out = "save the model again"
    else:
        try:
            validate_repo_id(repo)
        except HFValidationError as error:
            raise ExportError(
                f"{repo} is neither a folder nor a name on the Hugging Face hub; check the path"
            ) from error
        if similar := nearest(repo, preset.shipped_names(), _RESEMBLANCE):
            way_out = f"use one of the nearest presets: {similar}"
        elif "/" in repo:
            way_out = "give a folder with its config.json, which is enough for --random-weights"
        else:
            way_out = f"name its library, as in timm:{repo} or torchvision:{repo}"
    with hub.access(repo, way_out, revision):
        return hub.read_json(repo, hub.CONFIG_FILE, revision)
