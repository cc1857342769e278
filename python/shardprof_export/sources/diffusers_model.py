"""Builds the denoiser of a pipeline of diffusers, or a single model of that library.

A pass is one denoising step. The library's models share the names of their arguments and of their
config's keys, so the inputs follow from those names, and no class is known here.
"""

import contextlib
import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from huggingface_hub import errors

from shardprof_export import weights
from shardprof_export.errors import ExportError, describe, note, warn
from shardprof_export.hf import hub, shards, storage
from shardprof_export.model import Input, Model
from shardprof_export.options import Options

Config = Mapping[str, Any]

_DENOISERS = ("transformer", "unet")
_AUTOENCODERS = ("vae", "vqvae", "movq")
_STEM = "diffusion_pytorch_model"
_VARIANTS = (None, "bf16", "fp16")

_DEFAULT_PIXELS = 512
_DEFAULT_TOKENS = 128
_USUAL_SCALE = 8
_COLOURS = 3

_LATENTS = ("hidden_states", "sample")
_TEXT = "encoder_hidden_states"
_TEXT_MASKS = ("encoder_attention_mask", "encoder_hidden_states_mask", "encoder_mask")
# A model that projects its text also has the later keys, for the width after the projection.
_TEXT_WIDTHS = (
    *("encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_dim", "text_embed_dim"),
    *("cap_feat_dim", "cross_attention_dim"),
)
_ADDED = "added_cond_kwargs"
_ADDED_KEYS = ("text_embeds", "time_ids", "image_embeds", "hint", "resolution", "aspect_ratio")

_OWN_FUNCTION = "give a function that builds it, as package.module:function"


@dataclass(frozen=True)
class _Part:
    """One model of a repository."""

    repo: str
    revision: str | None
    folder: str
    """Within the repository, with a closing slash. It is empty for the repository itself."""
    config: Config

    def __str__(self) -> str:
        return f"the {self.folder[:-1]} of {self.repo}" if self.folder else self.repo


def load(repo: str, config: Config, pipeline: Config, options: Options) -> Model:
    """`config` and `pipeline` are the repository's config.json and model_index.json, or empty."""
    with hub.access(repo, _OWN_FUNCTION, options.revision):
        whole = _Part(repo, options.revision, "", config)
        part = _denoiser(whole, pipeline) if pipeline else whole
        autoencoder = _autoencoder(whole, pipeline)
    model_class = _class_of(part)
    way_out = _OWN_FUNCTION if options.random_weights else hub.NO_WEIGHTS
    with hub.access(repo, way_out, options.revision):
        module, own, dtype = _with_weights(model_class, part, options)
    call = _plan_call(repo, module, dtype, _scale_of(autoencoder), options)
    files = list(Path(repo, part.folder).iterdir()) if Path(repo).is_dir() else []
    if autoencoder and Path(autoencoder.repo).is_dir():
        files.append(Path(autoencoder.repo, autoencoder.folder, hub.CONFIG_FILE))
    return Model(
        repo,
        module,
        call.inputs,
        call,
        repos=(repo,),
        files=tuple(files),
        config_hash=storage.config_hash(part.config),
        weights=own,
    )


def _library_of(pipeline: Config, name: str) -> str | None:
    """An index lists a part as its library and class, which are null if the part is absent."""
    entry = pipeline.get(name)
    return entry[0] if isinstance(entry, list) and entry else None


def _part_of(whole: _Part, name: str) -> _Part:
    config = hub.read_optional_json(whole.repo, f"{name}/{hub.CONFIG_FILE}", whole.revision)
    return _Part(whole.repo, whole.revision, f"{name}/", config)


def _denoiser(whole: _Part, pipeline: Config) -> _Part:
    name = next((name for name in _DENOISERS if _library_of(pipeline, name)), None)
    if name is None:
        others = ", ".join(key for key in pipeline if _library_of(pipeline, key)) or "none"
        raise ExportError(
            f"the pipeline {whole.repo} has neither a transformer nor a unet; give the folder of "
            f"one of its models (it has {others})"
        )
    part = _part_of(whole, name)
    if (library := _library_of(pipeline, name)) != "diffusers":
        raise ExportError(
            f"{part} comes from the module {library}, and only diffusers' own models load by "
            f"name; {_OWN_FUNCTION}"
        )
    if part.config:
        return part
    if "_class_name" in whole.config:  # The first pipelines kept their one model at the top.
        return whole
    raise ExportError(f"{whole.repo} lacks {name}/{hub.CONFIG_FILE}; save or download it again")


def _autoencoder(whole: _Part, pipeline: Config) -> _Part | None:
    """A model's own folder may lie within that of its pipeline."""
    if not pipeline and Path(whole.repo).is_dir():
        whole = _Part(str(Path(whole.repo).resolve().parent), None, "", {})
        pipeline = hub.read_optional_json(whole.repo, hub.PIPELINE_FILE, None)
    names = (name for name in _AUTOENCODERS if _library_of(pipeline, name))
    return next((_part_of(whole, name) for name in names), None)


def _first(config: Config, *keys: str) -> Any:
    return next((config[key] for key in keys if config.get(key)), None)


def _scale_of(autoencoder: _Part | None) -> int | None:
    """The pixels along one side of a latent's element, if the autoencoder's config tells."""
    config = autoencoder.config if autoencoder else {}
    if stated := _first(config, "scale_factor_spatial", "spatial_compression_ratio"):
        return int(stated)
    if halvings := config.get("spatio_temporal_scaling"):
        return int(config.get("patch_size", 1) << sum(halvings))
    levels = _first(config, "dim_mult", "encoder_block_out_channels", "block_out_channels")
    return 1 << (len(levels) - 1) if levels else None


def _class_of(part: _Part) -> Any:
    name = str(part.config.get("_class_name"))
    found = getattr(diffusers, name, None)
    if "auto_map" in part.config:
        raise ExportError(f"{part} needs its own code, which is never run; {_OWN_FUNCTION}")
    if not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
        raise ExportError(
            f"{part} is a {name}, which is no model of diffusers {diffusers.__version__}; "
            f"upgrade diffusers, or {_OWN_FUNCTION}"
        )
    if part.config.get("quantization_config"):
        raise ExportError(f"{part} is quantised; give the model that it was made from")
    return found


def _build(model_class: Any, config: Config, dtype: torch.dtype) -> torch.nn.Module:
    """Each tensor has the type that `from_pretrained` would give it."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        module: torch.nn.Module = model_class.from_config(dict(config))
    finally:
        torch.set_default_dtype(usual)
    in_float32 = set(getattr(module, "_keep_in_fp32_modules", None) or ())
    for name, tensor in module.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            is_kept = not in_float32.isdisjoint(name.split("."))
            tensor.data = tensor.data.to(torch.float32 if is_kept else dtype)
    return module.eval()


def _find_safetensors(part: _Part) -> tuple[shards.Shards | None, str | None]:
    """Also the variant, such as fp16, where the repository has no plain checkpoint."""
    stem = part.folder + _STEM
    for variant in _VARIANTS:
        mark = f".{variant}" if variant else ""
        names = shards.FileNames(
            f"{stem}{mark}.safetensors", f"{stem}.safetensors.index{mark}.json"
        )
        if found := shards.find(part.repo, part.revision, names):
            return found, variant
    return None, None


def _fetch_pickle(part: _Part, name: str) -> None:
    if Path(part.repo).is_dir():
        if Path(part.repo, name).is_file():
            return
    else:
        with contextlib.suppress(errors.RemoteEntryNotFoundError):
            hub.fetch_weights(part.repo, [name], part.revision)
            return
    raise ExportError(f"{part} has no {_STEM}.safetensors, nor a .bin; {hub.NO_WEIGHTS}")


def _with_weights(
    model_class: Any, part: _Part, options: Options
) -> tuple[torch.nn.Module, weights.Weights, torch.dtype]:
    found, variant, stored = None, None, None
    if Path(part.repo).is_dir() or not options.random_weights:
        found, variant = _find_safetensors(part)
        pickle = f"{part.folder}{_STEM}.bin"
        if found is None and not options.random_weights:
            _fetch_pickle(part, pickle)
        if options.dtype is None:
            stored = (
                storage.commonest_type(found.some_headers())
                if found
                else storage.type_of_pickle(part.repo, part.revision, pickle)
            )
    dtype = stored or options.library_dtype
    build = partial(_build, model_class, part.config, dtype)
    if options.random_weights:
        return *weights.seeded(build), dtype

    torch.manual_seed(weights.SEED)
    bare = weights.skeleton(build)
    recipes = _recipes(bare, found) if found and bare is not None else {}
    if found and bare is not None:
        gaps = found.gaps_for(bare, recipes)
        _refuse_gaps(part, "has the wrong shape for", gaps.mismatched)
        _refuse_gaps(part, "lacks", gaps.missing)
        own = (recipes[name] for name, _ in bare.named_parameters() if name in recipes)
        if (found.is_sharded or weights.is_too_large(bare)) and all(map(found.are_floating, own)):
            return bare, found.behind_skeleton(bare, recipes), dtype
    if bare is not None and weights.is_too_large(bare):
        note(
            f"the weights of {part} are not stored as safetensors of 16 bits or more, so all are "
            "loaded; --random-weights loads none"
        )
    module = _load_whole(model_class, part, dtype, found, variant)
    return module, found.behind_loaded(module, recipes) if found else weights.Weights(), dtype


def _recipes(module: Any, found: shards.Shards) -> dict[str, weights.Pieces]:
    """By the names of the model's weights, some of which old checkpoints call otherwise."""
    recipes: dict[str, weights.Pieces] = {key: ((file, key),) for key, file in found.files.items()}
    module._fix_state_dict_keys_on_load(recipes)
    return {name: recipes[name] for name in module.state_dict() if name in recipes}


def _refuse_gaps(part: _Part, problem: str, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise ExportError(
            f"the checkpoint of {part} {problem} {min(names)}{more}; correct its "
            f"{hub.CONFIG_FILE}, or {hub.NO_WEIGHTS}"
        )


def _load_whole(
    model_class: Any,
    part: _Part,
    dtype: torch.dtype,
    found: shards.Shards | None,
    variant: str | None,
) -> torch.nn.Module:
    """The library is given a folder on this machine, so that it downloads nothing by itself."""
    if found and not Path(part.repo).is_dir():
        hub.fetch_weights(part.repo, sorted(set(found.files.values())), part.revision)
    folder = hub.fetch(part.repo, part.folder + hub.CONFIG_FILE, part.revision).parent
    diffusers.utils.logging.disable_progress_bar()
    loaded: tuple[torch.nn.Module, Config] = model_class.from_pretrained(
        str(folder),
        torch_dtype=dtype,
        variant=variant,
        use_safetensors=found is not None,
        output_loading_info=True,
    )
    module, report = loaded
    _refuse_gaps(part, "lacks", report["missing_keys"])
    return module


@dataclass(frozen=True)
class _Latents:
    """The noisy picture or video that a denoiser takes."""

    shape: tuple[int, ...]
    grid: tuple[int, int, int] | None = None
    """The frames, rows and columns of a model that takes its patches as a flat list."""


def _sides(
    name: str, config: Config, step: int, scale: int | None, options: Options
) -> tuple[int, int]:
    """The latents' height and width. Each must be a multiple of `step`."""
    if options.image_size is None:
        size = _first(config, "sample_size")
        sides = size if isinstance(size, list | tuple) else (size, size)
        height, width = config.get("sample_height", sides[0]), config.get("sample_width", sides[-1])
        if height and width:
            return height, width
    if scale is None:
        is_in_pixels = config["in_channels"] <= _COLOURS
        scale = 1 if is_in_pixels else _USUAL_SCALE
        if options.image_size and not is_in_pixels:
            warn(
                f"{name} comes with no VAE, so its latents are taken to be {scale} times smaller "
                "than --image-size; if they are not, give their shape with -s"
            )
    unit = scale * step
    height, width = options.image_size or (_DEFAULT_PIXELS // unit * unit,) * 2
    if height % unit or width % unit:
        raise ExportError(
            f"{name} cannot make a picture of {height} by {width} pixels; give --image-size "
            f"multiples of {unit}"
        )
    return height // scale, width // scale


def _latents(
    name: str, module: Any, arguments: Collection[str], scale: int | None, options: Options
) -> _Latents | None:
    config = module.config
    if not (channels := config.get("in_channels")):
        return None
    patch = config.get("patch_size") or 1
    patch_frames, step = patch[:2] if isinstance(patch, list | tuple) else (None, patch)
    takes_ids = "txt_ids" in arguments or "img_shapes" in arguments
    if takes_ids or "height" in arguments:
        step = 2 if takes_ids else step  # Their pipelines pack 2 by 2 elements into a token.
        rows, columns = (side // step for side in _sides(name, config, step, scale, options))
        return _Latents((rows * columns, channels), (1, rows, columns))
    sides = _sides(name, config, step, scale, options)
    if not _is_for_video(module):
        return _Latents((channels, *sides))
    patch_frames = patch_frames or config.get("patch_size_t") or 1
    ratio = config.get("temporal_compression_ratio")
    frames = ((_first(config, "sample_frames", "video_length") or 1) - 1) // (ratio or 1) + 1
    frames = math.ceil(frames / patch_frames) * patch_frames
    # The models whose config has that ratio take their frames before their channels.
    return _Latents((frames, channels, *sides) if ratio else (channels, frames, *sides))


def _is_for_video(module: torch.nn.Module) -> bool:
    return "3D" in type(module).__name__


def _grid_for(latents: _Latents, tokens: int) -> tuple[int, int, int]:
    """Of a flat list whose length the user chose, only the length matters to the time."""
    if latents.grid and math.prod(latents.grid) == tokens:
        return latents.grid
    rows = next(n for n in range(math.isqrt(tokens), 0, -1) if tokens % n == 0)
    return 1, rows, tokens // rows


def _conditions(
    module: Any, arguments: Mapping[str, inspect.Parameter], dtype: torch.dtype, options: Options
) -> list[Input]:
    """All that the config calls for besides the latents, whether or not `forward` takes it."""
    config = module.config
    floats: dict[str, tuple[int, ...]] = {"timestep": ()}
    floats |= dict.fromkeys(("original_size", "target_size", "crop_coords"), (2,))
    integers = []
    tokens = _first(config, "max_text_seq_length", "text_len") or _DEFAULT_TOKENS
    if width := config.get("image_dim"):
        # Such a model takes CLIP's tokens, and finds them by counting back over those of its text.
        floats["encoder_hidden_states_image"], tokens = (257, width), 512
    tokens = options.seq_len or tokens
    if width := _first(config, *_TEXT_WIDTHS):
        floats[_TEXT] = (tokens, width[0] if isinstance(width, list | tuple) else width)
        # The pipelines of UNets pass no mask, and a mask makes attention slower.
        if "sample" not in arguments:
            integers += [Input(n, torch.int64, (tokens,), marks_padding=True) for n in _TEXT_MASKS]
    if width := config.get("pooled_projection_dim"):
        floats["pooled_projections"] = (width,)
    if config.get("guidance_embeds"):
        floats["guidance"] = ()
    if width := config.get("time_cond_proj_dim"):
        floats["timestep_cond"] = (width,)
    if classes := _first(config, "num_class_embeds", "num_embeds_ada_norm"):
        integers.append(Input("class_labels", torch.int64, (), classes))
    if config.get("time_embedding_type") in {"learned", "fourier"}:
        # One looks the timestep up in a table, and the other takes its logarithm.
        del floats["timestep"]
        integers.append(Input("timestep", torch.int64, ()))
    floats |= _added_conditions(module)
    return [*(Input(name, dtype, shape) for name, shape in floats.items()), *integers]


def _added_conditions(module: Any) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors that go into the dict `added_cond_kwargs`."""
    config = module.config
    if config.get("addition_embed_type") == "text_time":
        sizes = 6  # the picture's original size, its crop and its target size
        width = config["projection_class_embeddings_input_dim"]
        width -= sizes * config["addition_time_embed_dim"]
        return {"text_embeds": (width,), "time_ids": (sizes,)}
    if getattr(module, "use_additional_conditions", False):
        return {"resolution": (2,), "aspect_ratio": (1,)}
    return {}


def _image_ids(grid: tuple[int, int, int], axes: int, latents: torch.Tensor) -> torch.Tensor:
    """A row for each token, with its frame, row and column, and zeros for any further axes."""
    ranges = (torch.arange(size, dtype=torch.float32, device=latents.device) for size in grid)
    ids = torch.stack(torch.meshgrid(*ranges, indexing="ij"), dim=-1).flatten(0, -2)
    return torch.nn.functional.pad(ids, (0, axes - len(grid)))


def _positions(
    config: Config, grid: tuple[int, int, int], tokens: int
) -> dict[str, Callable[[torch.Tensor], object]]:
    """By argument, a function of the latents that says where the tokens of a flat list are."""
    axes = max(len(config.get("axes_dims_rope") or ()), len(grid))
    return {
        "img_ids": partial(_image_ids, grid, axes),
        "txt_ids": lambda latents: latents.new_zeros((tokens, axes), dtype=torch.float32),
        "img_shapes": lambda latents: [[grid]] * len(latents),
        "txt_seq_lens": lambda latents: [tokens] * len(latents),
        "num_frames": lambda _: grid[0],
        "height": lambda _: grid[1],
        "width": lambda _: grid[2],
    }


@dataclass(frozen=True)
class _Call:
    """Calls a model with one tensor for each input, and makes its other arguments."""

    name: str
    module: torch.nn.Module
    arguments: Mapping[str, inspect.Parameter]
    inputs: tuple[Input, ...]
    made: Mapping[str, Callable[[torch.Tensor], object]]

    def __call__(self, *tensors: torch.Tensor) -> object:
        given = {item.name: tensor for item, tensor in zip(self.inputs, tensors, strict=True)}
        values: dict[str, object] = {name: make(tensors[0]) for name, make in self.made.items()}
        values |= {name: tensor for name, tensor in given.items() if name in self.arguments}
        if added := {name: tensor for name, tensor in given.items() if name not in self.arguments}:
            values[_ADDED] = added
        if "return_dict" in self.arguments:
            values["return_dict"] = False
        try:
            result = self.module(**values)
        except (TypeError, AttributeError, ValueError) as error:
            self._explain(error, values)
            raise
        return result[0] if isinstance(result, tuple) and len(result) == 1 else result

    def _explain(self, error: Exception, values: Collection[str]) -> None:
        """Many arguments that a model needs have the default None all the same."""
        optional = [name for name, argument in self.arguments.items() if argument.default is None]
        taken = {*values, *(item.name for item in self.inputs)}
        left_out = [
            name
            for name in (*optional, *(_ADDED_KEYS if _ADDED in optional else ()))
            if name not in taken and not name.endswith("_kwargs")
        ]
        words = re.findall(r"\w+", str(error))
        named = [name for name in left_out if name in words]
        if named or (left_out and "NoneType" in words):
            raise ExportError(
                f"{self.name} fails without an input that cannot be worked out from its config "
                f"({describe(error)}); give --inputs with arrays for "
                f"{', '.join(item.name for item in self.inputs)} and those that it needs of "
                f"{', '.join(named or left_out)}, or {_OWN_FUNCTION}"
            ) from error


def _plan_call(
    name: str, module: Any, dtype: torch.dtype, scale: int | None, options: Options
) -> _Call:
    arguments = {
        key: argument
        for key, argument in inspect.signature(module.forward).parameters.items()
        if argument.kind not in {argument.VAR_POSITIONAL, argument.VAR_KEYWORD}
    }
    names = [*arguments, *(_ADDED_KEYS if _ADDED in arguments else ())]
    known = {item.name: item for item in _conditions(module, arguments, dtype, options)}
    if _TEXT not in known.keys() & names:
        options.refuse_seq_len(name)
    latents = _latents(name, module, arguments, scale, options) if names[0] in _LATENTS else None
    if latents:
        known[names[0]] = Input(names[0], dtype, latents.shape)
    placed = _positions(module.config, latents.grid, 0).keys() if latents and latents.grid else ()

    required = {key for key, argument in arguments.items() if argument.default is argument.empty}
    wanted = {*known, *required.difference(placed), *options.named_among(names)}
    defaults = [known.get(key, _blank(key, dtype, options)) for key in names if key in wanted]
    inputs = options.reshape(name, defaults)
    untouched = [ours.name for ours, item in zip(defaults, inputs, strict=True) if ours is item]
    if unknown := [key for key in untouched if key not in known]:
        raise ExportError(
            f"cannot work out {', '.join(unknown)} of {name} from its config; give -s, or an "
            "array in --inputs, for each of "
            f"{', '.join(item.name for item in inputs)}"
        )
    inputs = _with_masks_to_fit(inputs, untouched)
    _warn_of_guesses(name, module, arguments, inputs, untouched)

    made = {}
    if latents and latents.grid:
        tokens = next((item.shape[0] for item in inputs if item.name == _TEXT and item.shape), 0)
        grid = _grid_for(latents, math.prod(inputs[0].shape[:-1]))
        made = _positions(module.config, grid, tokens)
    return _Call(name, module, arguments, inputs, {k: made[k] for k in made if k in arguments})


def _blank(name: str, dtype: torch.dtype, options: Options) -> Input:
    """An input that only the user can describe."""
    types = (shape.dtype for shape in options.shapes if shape.name == name and shape.dtype)
    return Input(name, next((t for t in types if not t.is_floating_point), dtype), ())


def _with_masks_to_fit(inputs: tuple[Input, ...], untouched: Collection[str]) -> tuple[Input, ...]:
    """A mask that the user has not described is as long as the text that they have."""
    length = next((item.shape[:1] for item in inputs if item.name == _TEXT), ())
    return tuple(
        replace(item, shape=length) if item.marks_padding and item.name in untouched else item
        for item in inputs
    )


def _warn_of_guesses(
    name: str,
    module: Any,
    arguments: Collection[str],
    inputs: tuple[Input, ...],
    untouched: Collection[str],
) -> None:
    has_length = _first(module.config, "sample_frames", "video_length")
    if _is_for_video(module) and inputs[0].name in untouched and not has_length:
        warn(
            f"the config of {name} gives no length of video, so it gets the shortest, "
            f"{inputs[0]}; for another, give -s, or an array in --inputs, for each of "
            f"{', '.join(item.name for item in inputs)}"
        )
    is_left_out = all(item.name != "image_rotary_emb" for item in inputs)
    may_rotate = module.config.get("use_rotary_positional_embeddings", not hasattr(module, "rope"))
    if "image_rotary_emb" in arguments and is_left_out and may_rotate:
        warn(f"{name} gets no image_rotary_emb, so its times leave out any rotary embedding")
