"""A folder or repository with a PEFT adapter, which names the model that it belongs on."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from huggingface_hub import constants

from shardprof_export.errors import ExportError, require
from shardprof_export.hf import hub
from shardprof_export.model import Model
from shardprof_export.options import Options
from shardprof_export.sources import transformers_model


def _without_own_adapters() -> contextlib.AbstractContextManager[object]:
    """Left to itself, transformers loads any adapter that lies beside a model's weights."""
    return mock.patch("transformers.integrations.peft.is_peft_available", return_value=False)


def _base_of(repo: str, named: str) -> str:
    """A folder or a name on the hub.

    A relative path starts from where the training ran: here, or in a folder around the adapter.
    """
    folder = Path(repo).absolute()
    has_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    if has_weights and (folder / hub.CONFIG_FILE).is_file():
        return repo
    starts = (Path(), *((folder, *folder.parents) if folder.is_dir() else ()))
    for start in starts if named else ():
        if (start / named / hub.CONFIG_FILE).is_file():
            return str(start / named)
    if not hub.is_name(named):
        raise ExportError(
            f"the base model of the adapter {repo} ({named or 'none given'}) is neither a folder "
            f"with a {hub.CONFIG_FILE} nor a name on the Hugging Face hub; {_way_out(repo)}"
        )
    return named


def _way_out(repo: str) -> str:
    return f"correct base_model_name_or_path in {repo}/{hub.ADAPTER_CONFIG_FILE}"


def load(repo: str, settings: Mapping[str, Any], options: Options) -> Model:
    """`settings` are the content of its adapter_config.json."""
    with hub.access(repo, hub.NO_WEIGHTS, options.revision):
        file = next((n for n in hub.ADAPTER_FILES if hub.has_file(repo, n, options.revision)), None)
        merged = {} if file else hub.read_optional_json(repo, hub.CONFIG_FILE, options.revision)
    if merged:  # Only the adapter's settings were left behind.
        with _without_own_adapters():
            return transformers_model.load(repo, merged, options)

    require("peft")
    from shardprof_export.hf import adapter  # noqa: PLC0415 (it needs that package)

    found = adapter.read(repo, settings, file, options)
    base = _base_of(repo, settings.get("base_model_name_or_path") or "")
    revision = settings.get("revision") or constants.DEFAULT_REVISION
    with hub.access(base, _way_out(repo), settings.get("revision")):
        config = found.base_config(hub.read_json(base, hub.CONFIG_FILE, revision))
    with _without_own_adapters():
        model = transformers_model.load(base, config, replace(options, revision=revision), found)
    # The base comes first, since its weights are fetched later, by its commit.
    return replace(
        model,
        name=repo,
        repos=(*model.repos, repo),
        files=tuple(hub.local_files(repo, options.revision)),
        revision=revision,
    )
