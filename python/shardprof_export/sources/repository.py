"""A Hugging Face name or folder, which holds a model of transformers or timm, or an adapter."""

# ruff: noqa: PLC0415 (only one of the libraries is needed)

from collections.abc import Mapping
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
        config = {} if adapter else _read_config(repo, options.revision)
    if adapter:
        require("transformers")
        from shardprof_export.sources import adapted_model

        return adapted_model.load(repo, adapter, options)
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


def _read_config(repo: str, revision: str | None) -> dict[str, Any]:
    config = hub.read_optional_json(repo, hub.CONFIG_FILE, revision)
    if "model_type" not in config and "architecture" not in config:
        _refuse_diffusers(repo, config, revision)
    if Path(repo).is_dir() and not Path(repo, hub.CONFIG_FILE).is_file():
        raise ExportError(
            f"the folder {repo} has no {hub.CONFIG_FILE}; give one written by "
            "save_pretrained, or give a folder of layer files to profile -M"
        )
    return config or hub.read_json(repo, hub.CONFIG_FILE, revision)


def _refuse_diffusers(repo: str, config: Mapping[str, Any], revision: str | None) -> None:
    function = "a function that builds {}, as package.module:function, with -s or --inputs"
    if index := hub.read_optional_json(repo, "model_index.json", revision):
        libraries = {key: value[0] for key, value in index.items() if isinstance(value, list)}
        encoders = [k for k, v in libraries.items() if v == "transformers" and "encoder" in k]
        fix = function.format("one of them")
        if encoders and Path(repo).is_dir():
            fix += f", or the folder {Path(repo, encoders[0])}"
        raise ExportError(
            f"{repo} is a pipeline of diffusers ({index.get('_class_name', 'of no class')}), which "
            f"holds several models; give {fix}"
        )
    if "_class_name" in config:
        raise ExportError(
            f"{repo} is a model of diffusers ({config['_class_name']}), and only those of "
            f"transformers and timm load by name; give {function.format('it')}"
        )
