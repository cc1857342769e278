"""Finds out what kind of source a name is, and has that kind's module load it.

Those modules are imported on demand: each library takes seconds, and may not be installed.
"""

# ruff: noqa: PLC0415

from pathlib import Path

from shardprof_export import submodule
from shardprof_export.errors import ExportError, UsageError, require
from shardprof_export.model import Model
from shardprof_export.options import Options


def load_preset(path: Path, options: Options) -> Model:
    require("yaml", "transformers")
    from shardprof_export import preset
    from shardprof_export.sources import preset_model

    return preset_model.load(preset.read(path), options)


def load(source: str, options: Options) -> Model:
    """`SOURCE#MODULE` gives that module alone."""
    whole, mark, path = source.rpartition("#")
    # A '#' before a '/' or a ':' is part of a path.
    if mark and not {"/", ":"} & set(path) and not Path(source).exists():
        return submodule.select(_load_whole(whole, options), path)
    return _load_whole(source, options)


def is_python(source: str) -> bool:
    """Whether it may name the user's own code."""
    is_library = source.startswith(("timm:", "torchvision:"))
    return ":" in source and not is_library and not Path(source).is_dir()


def _load_whole(source: str, options: Options) -> Model:
    if not source.strip():
        raise ExportError("the name of the model is empty; give one, such as timm:resnet18")
    library, colon, name = source.partition(":")
    path = Path(source)
    if (colon and library in {"timm", "torchvision"}) or path.suffix == ".pt2":
        options.refuse_generation(source)
    if colon and library == "timm":
        require("timm")
        from shardprof_export.sources import timm_model

        return timm_model.load(name, options)
    if colon and library == "torchvision":
        options.refuse_revision(source)
        require("torchvision")
        from shardprof_export.sources import torchvision_model

        return torchvision_model.load(name, options)
    if path.suffix == ".pt2" and not path.is_dir():
        options.refuse_revision(source)
        if options.trains:
            raise UsageError(f"{source} has its mode fixed; to train, give the Python model")
        from shardprof_export.sources import exported_program

        return exported_program.load(path, options)
    if path.is_file():
        fix = "give the folder that holds the model's config.json, or a .pt2 file"
        if path.suffix == ".py":
            fix = f"name what it defines, as {source}:NAME"
        raise ExportError(f"cannot export the file {source}; {fix}")
    if colon and not path.is_dir():
        options.refuse_revision(source)
        from shardprof_export.sources import python_object

        return python_object.load(source, options)
    require("yaml", "huggingface_hub")
    from shardprof_export.sources import repository

    return repository.load(source, options)
