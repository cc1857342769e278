"""Chooses the classes for a repository from its config.json."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, dynamic_module_utils
from transformers.models.auto import modeling_auto

from shardprof_export.errors import ExportError, note


@contextlib.contextmanager
def never_asking() -> Iterator[None]:
    """transformers would prompt for leave to run the code of a repository that a config names."""
    with mock.patch.object(dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0):
        yield


def built_in(name: str) -> type[PreTrainedModel] | None:
    found = getattr(transformers, name, None)
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) else None


def code_references(raw: Mapping[str, Any]) -> list[str]:
    """The model classes that come with a repository, as `[other/repo--]file.Class`."""
    auto_map = raw.get("auto_map") or {}
    return [target for auto, target in auto_map.items() if auto.startswith("AutoModel")]


def choose(
    repo: str, raw: Mapping[str, Any], revision: str | None, *, trust_remote_code: bool
) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The model's class and configuration, given the content of config.json."""
    names: list[str] = raw.get("architectures") or []
    references = code_references(raw)
    known_type = raw.get("model_type") in transformers.CONFIG_MAPPING
    found = next(filter(None, map(built_in, names)), None)
    if references and not trust_remote_code and not (found and known_type):
        raise ExportError(
            f"{repo} needs its own code ({references[0]}) to be run; "
            "read that code and add --trust-remote-code"
        )
    if not (known_type or raw.get("auto_map")):
        raise ExportError(
            f"transformers {transformers.__version__} does not know the model_type of {repo} "
            f"({raw.get('model_type', 'none given')}); upgrade it, or give a function that "
            "builds the model, as package.module:function"
        )

    config = AutoConfig.from_pretrained(
        repo, revision=revision, trust_remote_code=trust_remote_code
    )
    # A config can name a kernel that needs a GPU, or one to download and run.
    config._attn_implementation = None
    _switch_off_extras(config)
    if references and trust_remote_code:
        named = (target for target in references if target.rpartition(".")[2] in names)
        reference = next(named, None if found else references[0])
        if reference:
            find = dynamic_module_utils.get_class_from_dynamic_module
            return find(reference, repo, revision=None if "--" in reference else revision), config
    if found is None:
        found = _usual_class(config)
        if names and _task(names[0]) != _task(found.__name__):
            raise ExportError(
                f"transformers has no class {names[0]}, and {found.__name__} is another model; "
                f"correct `architectures` in the config of {repo}, or give a function that builds "
                "the model, as package.module:function"
            )
        if names:
            note(f"transformers has no class {names[0]}, so {repo} runs as {found.__name__}")
    return found, config


def _task(class_name: str) -> str:
    """What a class adds to the bare model. Old checkpoints spell the same classes otherwise."""
    if class_name.endswith(("LMHeadModel", "ForCausalLM")):
        return "CausalLM"
    head = re.search(r"(?:For|With)([A-Z].*)", class_name)
    return head[1] if head else ""


def _switch_off_extras(config: PreTrainedConfig) -> None:
    """A stage runs one plain pass, with no cache of keys and values."""
    for key in ("use_cache", "output_attentions", "output_hidden_states"):
        if getattr(config, key, False):
            setattr(config, key, False)
    config.return_dict = True
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            _switch_off_extras(part)


def _usual_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """A generator has its head. Encoders, which transformers can also run causally, have none."""
    kind = type(config)
    if getattr(config, "is_encoder_decoder", False):
        tables = [
            modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
            modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        ]
    elif kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING:
        tables = []
    else:
        tables = [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING]
    for table in (*tables, modeling_auto.MODEL_MAPPING):
        if kind in table:
            found: Any = table[kind]
            chosen: type[PreTrainedModel] = found[0] if isinstance(found, tuple) else found
            return chosen
    raise ExportError(
        f"the config of {config.name_or_path} names no class of transformers; "
        "set `architectures` in its config.json"
    )
