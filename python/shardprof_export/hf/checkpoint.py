"""Gives a transformers model its weights, pretrained or seeded."""

import copy
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from shardprof_export import quiet, weights
from shardprof_export.errors import note
from shardprof_export.hf import shards, wrappers
from shardprof_export.hf.shards import Gaps
from shardprof_export.options import Options
from shardprof_export.weights import SEED, Pieces, Weights


@dataclass(frozen=True)
class Loaded:
    module: PreTrainedModel
    weights: Weights
    gaps: Gaps = Gaps(frozenset(), frozenset())  # noqa: RUF009 (it is frozen)
    """These got seeded values in place of pretrained ones."""


def build(
    model_class: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype
) -> PreTrainedModel:
    # Unlike a cast afterwards, this leaves rotary frequencies and the like in float32.
    module: PreTrainedModel = model_class._from_config(copy.deepcopy(config), dtype=dtype)
    module.eval()
    return module


def seeded(
    model_class: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype
) -> Loaded:
    return Loaded(*weights.seeded(partial(build, model_class, config, dtype)))


def _end_to_end(converter: WeightConverter, keys: Mapping[str, list[str]]) -> list[str]:
    """The order in which it joins those tensors, given by pattern. Empty if it does more."""
    if not all(isinstance(step, Concatenate | MergeModulelist) for step in converter.operations):
        return []
    listed = [key for own in keys.values() for key in own]
    labelled = torch.arange(4 * len(listed)).view(-1, 2, 2)
    parts = iter(labelled)
    tensors: Any = {pattern: [next(parts) for _ in own] for pattern, own in keys.items()}
    patterns = {key: getattr(converter, key) for key in ("source_patterns", "target_patterns")}
    for step in converter.operations:
        tensors = step.convert(tensors, **patterns)
    joined = torch.cat([tensor.reshape(-1, 2, 2) for tensor in tensors.values()])
    order = joined[:, 0, 0] // 4
    return [listed[index] for index in order] if joined.equal(labelled[order]) else []


def _destinations(
    module: PreTrainedModel, keys: Iterable[str], changes: Sequence[Any]
) -> Iterator[tuple[str, str, str | None]]:
    """Each key that the model has a weight for, that weight's name, and the converter's pattern."""
    renamings: Any = [change for change in changes if not isinstance(change, WeightConverter)]
    converters = [change for change in changes if isinstance(change, WeightConverter)]
    names = module.state_dict()
    rename = core_model_loading.rename_source_key
    for key in sorted(keys, key=core_model_loading.dot_natural_key):
        name, pattern = rename(key, renamings, converters, module.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = rename(key, [], [], module.base_model_prefix, names)
        if name in names:
            yield key, name, pattern


def names_of(module: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """By a checkpoint's key, the weight that it goes into. Those that go into none are left out."""
    changes = get_model_conversion_mapping(module)
    return {key: name for key, name, _ in _destinations(module, keys, changes)}


def _recipes(
    module: PreTrainedModel, files: Mapping[str, str], key_mapping: Mapping[str, str] | None
) -> dict[str, Pieces]:
    """By transformers' own renamings. A weight that it rearranges has no pieces."""
    changes = get_model_conversion_mapping(module, dict(key_mapping) if key_mapping else None)
    groups: dict[str, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key, name, pattern in _destinations(module, files, changes):
        groups[name][pattern].append(key)
    converters = [change for change in changes if isinstance(change, WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}

    def keys_of(group: Mapping[Any, list[str]]) -> list[str]:
        first = next(iter(group))
        return group[None][-1:] if None in group else _end_to_end(by_pattern[first], group)

    return {name: tuple((files[k], k) for k in keys_of(group)) for name, group in groups.items()}


def _keep_in_float32(module: PreTrainedModel, dtype: torch.dtype) -> None:
    """As `from_pretrained` does for the modules that a model names."""
    if patterns := list(module._get_dtype_plan(dtype)):
        named = core_model_loading.build_glob_alternation(patterns)[0]
        for name, tensor in module.state_dict(keep_vars=True).items():
            if named.search(name) and tensor.is_floating_point():
                tensor.data = tensor.data.float()


def _load_whole(
    model_class: type[PreTrainedModel],
    config: PreTrainedConfig,
    repo: str,
    options: Options,
    key_mapping: Mapping[str, str] | None,
) -> tuple[PreTrainedModel, Gaps]:
    # Otherwise loading a checkpoint in the older format asks the hub to convert the repository.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    quiet.transformers_progress()
    torch.manual_seed(SEED)
    loaded: Any = model_class.from_pretrained(
        repo,
        config=config,
        dtype=options.library_dtype,
        revision=options.revision or "main",
        key_mapping=key_mapping or None,
        # Some quantizers would take a GPU.
        device_map="cpu" if getattr(config, "quantization_config", None) else None,
        weights_only=True,
        trust_remote_code=False,  # Here it would only fetch code for generate().
        ignore_mismatched_sizes=True,  # The caller refuses them, by name.
        output_loading_info=True,
    )
    module, report = loaded
    mismatched = frozenset(key for key, *_ in report["mismatched_keys"])
    return module, Gaps(frozenset(report["missing_keys"]), mismatched)


def pretrained(
    model_class: type[PreTrainedModel],
    config: PreTrainedConfig,
    repo: str,
    options: Options,
    key_mapping: Mapping[str, str] | None = None,
) -> Loaded:
    """A large or sharded checkpoint is not read, if its tensors are the model's weights."""
    is_plain = not getattr(config, "transformers_weights", None)
    found = shards.find(repo, options.revision) if is_plain else None
    torch.manual_seed(SEED)
    bare = weights.skeleton(partial(build, model_class, config, options.library_dtype))
    named = bare or wrappers.outline(model_class, config)
    key_mapping = key_mapping or wrappers.key_mapping(named, repo, options.revision, found)
    recipes = _recipes(bare, found.files, key_mapping) if found and bare is not None else {}
    if bare is not None and (weights.is_too_large(bare) or (found and found.is_sharded)):
        floating = (name for name, _ in bare.named_parameters() if name in recipes)
        if (
            found
            and all(recipes.values())
            and all(found.are_floating(recipes[n]) for n in floating)
        ):
            found.untie_what_differs(bare, recipes)
            _keep_in_float32(bare, options.library_dtype)
            gaps = found.gaps_for(bare, recipes)
            return Loaded(bare, found.behind_skeleton(bare, recipes), gaps)
        if weights.is_too_large(bare):
            note(
                f"the weights of {repo} are not stored as safetensors in the model's own layout, "
                "so all are loaded; --random-weights loads none"
            )
    module, gaps = _load_whole(model_class, config, repo, options, key_mapping)
    in_place = {name: pieces for name, pieces in recipes.items() if pieces}
    return Loaded(module, found.behind_loaded(module, in_place) if found else Weights(), gaps)


def with_quantizer(
    unquantised: PreTrainedModel, settings: Mapping[str, Any], repo: str, options: Options
) -> Loaded:
    """Reads all of a quantised checkpoint, into the modules that its quantizer chooses."""
    config = copy.deepcopy(unquantised.config)
    config.quantization_config = copy.deepcopy(dict(settings))
    found = shards.find(repo, options.revision)
    key_mapping = wrappers.key_mapping(unquantised, repo, options.revision, found)
    module, gaps = _load_whole(type(unquantised), config, repo, options, key_mapping)
    return Loaded(module, Weights(), gaps)


def listed(names: Collection[str]) -> str:
    """The first name, and how many others there are."""
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
