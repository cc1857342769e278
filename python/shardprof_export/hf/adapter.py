"""Puts a LoRA adapter, as PEFT saves it, on the model that it was made for."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.models.auto import modeling_auto

from shardprof_export.errors import ExportError, summarise
from shardprof_export.hf import architecture, checkpoint, hub
from shardprof_export.options import Options
from shardprof_export.weights import SEED

_PREFIX = "base_model.model."
_CLASSES_BY_TASK: Mapping[str, Mapping[str, Any]] = {
    "CAUSAL_LM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_2_SEQ_LM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_CLS": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "FEATURE_EXTRACTION": modeling_auto.MODEL_MAPPING_NAMES,
}
_APPLIED = {
    *("task_type", "r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "bias", "lora_bias", "fan_in_fan_out"),
    *("use_rslora", "use_dora"),
}
# These say where the adapter comes from, or belong to a setting that is checked by itself.
_IGNORED = {
    *("peft_type", "peft_version", "base_model_name_or_path", "revision", "auto_mapping"),
    *("inference_mode", "init_lora_weights", "runtime_config", "megatron_core"),
    *("qalora_group_size", "loftq_config", "eva_config", "corda_config"),
}
# With others, such as PiSSA, PEFT rewrites the base's weights each time that it loads the adapter.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    repo: str
    settings: Mapping[str, Any]
    """The content of its adapter_config.json."""
    tensors: Mapping[str, torch.Tensor]
    is_seeded: bool
    """If so, `tensors` give only sizes, and there may be none."""

    @property
    def names(self) -> set[str]:
        """Those of its tensors, among which are the base's weights that it replaces."""
        return {key.removeprefix(_PREFIX) for key in self.tensors}

    def base_config(self, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        """The base's config.json, naming the class that the adapter was trained in."""
        task = self.settings.get("task_type") or ""
        own = [architecture.built_in(name) for name in raw.get("architectures") or ()]
        # The table has only the text model of one that also takes images.
        if task.endswith("_LM") and any(kind is None or kind.can_generate() for kind in own):
            return raw
        name = _CLASSES_BY_TASK.get(task, {}).get(raw.get("model_type", ""))
        name = name or (self.settings.get("auto_mapping") or {}).get("base_model_class")
        is_known = isinstance(name, str) and architecture.built_in(name)
        return {**raw, "architectures": [name]} if is_known else raw

    def size_head(self, config: PreTrainedConfig) -> None:
        """Only the classifier's own weight says how many labels it has."""
        for key, tensor in self.tensors.items():
            if re.search(r"\.(classifier|score)(\.out_proj)?\.weight$", key):
                config.num_labels = len(tensor)

    def onto(self, base: checkpoint.Loaded) -> checkpoint.Loaded:
        """Changes the module in place, so that it keeps its class and the names of its blocks."""
        known = {field.name for field in fields(peft.LoraConfig)} & _APPLIED
        applied = {key: value for key, value in self.settings.items() if key in known}
        torch.manual_seed(SEED)
        try:
            resized = self._resize_vocabulary(base.module)
            config = peft.LoraConfig(**applied, init_lora_weights=False)
            wrapper = peft.get_peft_model(base.module, config)
            replaced = resized if self.is_seeded else self._load_into(wrapper, resized)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise self._misfit(summarise(error)) from error
        base.module.eval()
        kept = set(base.module.state_dict(keep_vars=True).values()) - replaced
        sources = {key: source for key, source in base.weights.sources.items() if key in kept}
        return replace(base, weights=replace(base.weights, sources=sources))

    def _misfit(self, cause: str) -> ExportError:
        return ExportError(
            f"the adapter {self.repo} does not fit its base model ({cause}); "
            f"check {hub.ADAPTER_CONFIG_FILE}"
        )

    def _resize_vocabulary(self, module: PreTrainedModel) -> set[torch.Tensor]:
        """PEFT saves the embeddings of a model that was given new tokens. Returns those resized."""
        table: object = None
        with contextlib.suppress(NotImplementedError):
            table = module.get_input_embeddings()
        if not isinstance(table, torch.nn.Embedding):
            return set()
        paths = [path for path, part in module.named_modules() if part is table]
        keys = (f"{_PREFIX}{paths[0]}{inner}.weight" for inner in ("", ".base_layer"))
        rows = next((len(self.tensors[key]) for key in keys if key in self.tensors), None)
        if rows in {None, len(table.weight)}:
            return set()
        shapes = {weight: weight.shape for weight in module.parameters()}
        module.resize_token_embeddings(rows, mean_resizing=False)
        return {weight for weight in module.parameters() if shapes.get(weight) != weight.shape}

    def _load_into(self, wrapper: torch.nn.Module, resized: set[torch.Tensor]) -> set[torch.Tensor]:
        """Returns the weights that now have the adapter's values."""
        own = wrapper.state_dict(keep_vars=True)
        loaded: set[torch.Tensor] = set()

        def vet(_module: object, state: Mapping[str, torch.Tensor], *_: object) -> None:
            for key, tensor in state.items():
                if key not in own or own[key].shape != tensor.shape:
                    problem = "it has the wrong shape for" if key in own else "nothing takes its"
                    raise self._misfit(f"{problem} {_as_stored(key)}")
                # A stand-in shares its memory with others, and a loaded weight with its file.
                own[key].data = own[key].new_empty(tensor.shape)
                loaded.add(own[key])

        with wrapper.register_load_state_dict_pre_hook(vet):
            peft.set_peft_model_state_dict(wrapper, dict(self.tensors))
        needed = {weight for weight in wrapper.parameters() if weight.requires_grad} | resized
        if lacking := [_as_stored(k) for k, w in own.items() if w in needed and w not in loaded]:
            raise self._misfit(f"it lacks {checkpoint.listed(lacking)}")
        return loaded


def _as_stored(key: str) -> str:
    return re.sub(r"(\.modules_to_save)?\.default\b", "", key.removeprefix(_PREFIX))


def _refuse_unsupported(repo: str, settings: Mapping[str, Any], options: Options) -> None:
    names = [key for key, value in settings.items() if value and key not in _APPLIED | _IGNORED]
    start = settings.get("init_lora_weights", True)
    if start not in _PLAIN_INITIALISATIONS and not options.random_weights:
        names.insert(0, f"init_lora_weights={start}")
    if (kind := settings.get("peft_type")) != "LORA":
        names = [f"peft_type={kind} in place of LORA"]
    if names:
        raise ExportError(
            f"the adapter {repo} has {', '.join(names)}, which is not supported; merge it into "
            "its model, or give a function that builds both, as package.module:function"
        )


def read(repo: str, settings: Mapping[str, Any], file: str | None, options: Options) -> Adapter:
    """`file` is the one of `repo` that has its weights."""
    _refuse_unsupported(repo, settings, options)
    if file is None and not options.random_weights:
        raise ExportError(
            f"the adapter {repo} has no {' or '.join(hub.ADAPTER_FILES)}; add it, or "
            f"{hub.NO_WEIGHTS}"
        )
    tensors = {}
    if file is not None and (Path(repo).is_dir() or not options.random_weights):
        with hub.access(repo, hub.NO_WEIGHTS, options.revision):
            path = hub.fetch(repo, file, options.revision)
            tensors = modeling_utils.load_state_dict(path, weights_only=True)
    return Adapter(repo, settings, tensors, options.random_weights)
