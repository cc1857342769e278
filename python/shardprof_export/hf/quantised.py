"""Counts a quantised checkpoint's weights as a server holds them, which is as they are stored.

It also decides whether their kernels can be run. If not, the model is built unquantised and with
seeded weights, and stands in for the real one. The sizes come from the checkpoint's headers, or
else from its config alone.
"""

import contextlib
import copy
import fnmatch
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from shardprof_export.errors import ExportError, size_text, summarise
from shardprof_export.hf import checkpoint, hub
from shardprof_export.hf.shards import FLOATING, Header
from shardprof_export.model import Quantised
from shardprof_export.options import Options

Settings = Mapping[str, Any]

ON_CPU = {"": "cpu"}
ONLY_DEQUANTISED = "transformers would only dequantise its weights on a CPU"

_MODELOPT_FILE = "hf_quant_config.json"
_EXCLUDING_KEYS = (
    *("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"),
    "llm_int8_skip_modules",
)
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)$")
_HALF_BYTES, _FLOAT_BYTES = 2, 4


def take_settings(repo: str, config: PreTrainedConfig, revision: str | None) -> Settings:
    """Removes them from the config, which then builds plain layers. Empty if it has none."""
    parts = (config, config.get_text_config())
    found = [
        vars(part).pop(key, None)
        for part in parts
        for key in ("quantization_config", "compression_config")
    ]
    if settings := next(filter(None, found), None):
        return dict(settings)
    # NVIDIA's Model Optimizer keeps them in a file of their own.
    own = hub.read_optional_json(repo, _MODELOPT_FILE, revision).get("quantization")
    return {"quant_method": "modelopt", **own} if own and own.get("quant_algo") else {}


def _method_of(settings: Settings) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    method = str(settings.get("quant_method") or "").lower()
    if settings.get("quant_algo") and method in {"", "modelopt", "modelopt_fp4"}:
        return str(settings["quant_algo"]).lower()
    return method or "an unnamed format"


def _weight_of(key: str) -> str:
    """The key that the weight would have unquantised, of any of the tensors that make it up."""
    if experts := re.fullmatch(r"(.*\.(?:gate_up|down)_proj)(_(?!bias$)\w+)?", key):
        return experts[1]
    if key.endswith("bias"):
        return key
    module, mark, _ = key.rpartition(".weight.")
    return f"{module if mark else key.rpartition('.')[0]}.weight"


def _by_headers(module: PreTrainedModel, headers: Mapping[str, Header]) -> dict[str, int]:
    stored: Counter[str] = Counter()
    packed = set()
    for key, header in headers.items():
        stored[_weight_of(key)] += header.nbytes
        if header.dtype not in {*FLOATING, "I64", "BOOL"}:  # The last two are indices and masks.
            packed.add(_weight_of(key))
    sizes: Counter[str] = Counter()
    for key, name in checkpoint.names_of(module, packed).items():
        sizes[name] += stored[key]
    return dict(sizes)


@dataclass(frozen=True)
class _Matrix:
    """A weight that a method could quantise. A block's experts are several such in one."""

    name: str
    outputs: int
    inputs: int
    count: int = 1

    @property
    def path(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def elements(self) -> int:
        return self.outputs * self.inputs

    def groups(self, size: int | None) -> int:
        """How many scales it has if each is for so many inputs, or else for a whole row."""
        return self.outputs * (math.ceil(self.inputs / size) if size and size > 0 else 1)

    def blocks(self, sizes: Iterable[int]) -> int:
        pairs = zip((self.outputs, self.inputs), sizes, strict=True)
        return math.prod(math.ceil(length / size) for length, size in pairs)


def _matrices_of(module: PreTrainedModel) -> Iterable[_Matrix]:
    for path, part in module.named_modules():
        for own, weight in part.named_parameters(recurse=False):
            name = f"{path}.{own}"
            if own == "weight" and isinstance(part, torch.nn.Linear):
                yield _Matrix(name, *weight.shape)
            elif own == "weight" and isinstance(part, Conv1D):
                yield _Matrix(name, *reversed(weight.shape))
            elif weight.dim() == 3 and "experts" in path:
                joined = 2 if own == "gate_up_proj" else 1  # A checkpoint has the two apart.
                yield _Matrix(name, weight.size(1) // joined, weight.size(2), joined * len(weight))


def _fp8_bytes(matrix: _Matrix, settings: Settings) -> float:
    block = settings.get("weight_block_size")
    by_row = settings.get("quant_method") == "fbgemm_fp8"
    scales = matrix.blocks(block) if block else matrix.outputs if by_row else 1
    scales_input = settings.get("activation_scheme") == "static" or "quant_algo" in settings
    return matrix.elements + _FLOAT_BYTES * (scales + scales_input)


def _awq_bytes(matrix: _Matrix, settings: Settings) -> float:
    bits: int = settings.get("bits") or settings.get("w_bit") or 4
    groups = matrix.groups(settings.get("group_size", settings.get("q_group_size", 128)))
    return (matrix.elements + groups) * bits / 8 + groups * _HALF_BYTES


def _gptq_bytes(matrix: _Matrix, settings: Settings) -> float:
    """It also stores the group of each input."""
    return _awq_bytes(matrix, settings) + matrix.inputs * torch.int32.itemsize


def _mxfp4_bytes(matrix: _Matrix, _settings: Settings) -> float:
    return matrix.elements / 2 + matrix.elements / 32


def _nvfp4_bytes(matrix: _Matrix, settings: Settings) -> float:
    return matrix.elements / 2 + matrix.groups(settings.get("group_size") or 16) + 2 * _FLOAT_BYTES


def _bitsandbytes_bytes(matrix: _Matrix, settings: Settings) -> float:
    if settings.get("load_in_8bit"):
        return matrix.elements + matrix.outputs * _FLOAT_BYTES
    scales = matrix.elements / 64
    is_nested = settings.get("bnb_4bit_use_double_quant")
    return matrix.elements / 2 + scales * (1 + _FLOAT_BYTES / 256 if is_nested else _FLOAT_BYTES)


def _compressed_bytes(matrix: _Matrix, settings: Settings) -> float | None:
    groups = [one for one in (settings.get("config_groups") or {}).values() if one.get("weights")]
    named = (one for one in groups if _is_named(matrix.path, one.get("targets", ())))
    general = (one for one in groups if "Linear" in one.get("targets", ()))
    if (group := next(named, None) or next(general, None)) is None:
        return None
    scheme = group["weights"]
    bits: int = scheme.get("num_bits", 8)
    strategy = scheme.get("strategy") or "tensor"
    scales = 1 if strategy == "tensor" else matrix.groups(scheme.get("group_size"))
    if strategy == "block":
        scales = matrix.blocks(scheme["block_structure"])
    # Floats in small groups, as in NVFP4 and MXFP4, have scales of 8 bits.
    has_small_scales = scheme.get("type") == "float" and scheme.get("group_size") in {16, 32}
    zero_points = 0 if scheme.get("symmetric", True) else scales
    return (matrix.elements + zero_points) * bits / 8 + scales * (
        1 if has_small_scales else _HALF_BYTES
    )


_BYTES_BY_METHOD: Mapping[str, Callable[[_Matrix, Settings], float | None]] = {
    "fp8": _fp8_bytes,
    "fbgemm_fp8": _fp8_bytes,
    "awq": _awq_bytes,
    "gptq": _gptq_bytes,
    "mxfp4": _mxfp4_bytes,
    "nvfp4": _nvfp4_bytes,
    "bitsandbytes": _bitsandbytes_bytes,
    "compressed-tensors": _compressed_bytes,
}


def _is_named(path: str, patterns: Iterable[str]) -> bool:
    """The methods' lists have parts of a module's path, globs, and expressions after `re:`."""
    return any(
        re.match(pattern[3:], path)
        if pattern.startswith("re:")
        else fnmatch.fnmatchcase(f".{path}.", f"*.{pattern}.*")
        for pattern in patterns
    )


def _by_config(repo: str, module: PreTrainedModel, settings: Settings) -> dict[str, int]:
    method = _method_of(settings)
    if method not in _BYTES_BY_METHOD:
        raise ExportError(
            f"{repo} is quantised in {method}, whose size does not follow from its config; give a "
            "folder that has its safetensors files too"
        )
    excluded = [name for key in _EXCLUDING_KEYS for name in settings.get(key) or ()]
    # The lists have the checkpoint's names, which transformers may have changed.
    renamed = checkpoint.names_of(module, [f"{name}.weight" for name in excluded])
    excluded += [name.removesuffix(".weight") for name in renamed.values()]
    head: Any = module.get_output_embeddings()
    lists_its_head = (
        "config_groups" in settings or "quant_algo" in settings or settings.get("lm_head")
    )
    is_tied = (
        head is not None
        and sum(w is head.weight for _, w in module.named_parameters(remove_duplicate=False)) > 1
    )
    kept = {head.weight} if head is not None and (is_tied or not lists_its_head) else set()
    if method in {"awq", "gptq"}:  # They are calibrated on text, and leave any tower alone.
        decoder: Any = module.get_decoder()
        kept |= set(module.parameters()) - {*decoder.parameters(), getattr(head, "weight", None)}

    sizes = {}
    for matrix in _matrices_of(module):
        is_kept = (
            module.get_parameter(matrix.name) in kept
            or _ROUTER.search(matrix.path)
            or _is_named(matrix.path, excluded)
            or (method == "mxfp4" and "experts" not in matrix.name)
        )
        if not is_kept and (each := _BYTES_BY_METHOD[method](matrix, settings)) is not None:
            sizes[matrix.name] = matrix.count * math.ceil(each)
    return sizes


def count(
    repo: str, module: PreTrainedModel, settings: Settings, headers: Mapping[str, Header]
) -> Quantised | None:
    """None if no weight is quantised, as where the settings are only for the cache."""
    sizes = _by_headers(module, headers) or _by_config(repo, module, settings)
    tensors = module.state_dict(keep_vars=True)
    by_weight = {tensors[name]: size for name, size in sizes.items()}
    return Quantised(_method_of(settings), by_weight) if sizes else None


def quantizer_for(settings: Settings) -> Any:
    """That of transformers. It raises whatever the library does if it cannot run on this CPU."""
    quantizer = AutoHfQuantizer.from_config(copy.deepcopy(dict(settings)), pre_quantized=True)
    quantizer.validate_environment(device_map=dict(ON_CPU), weights_only=True)
    return quantizer


def _available_bytes() -> int:
    """The memory that this machine has available, within the limits of this process's cgroup."""
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    limits = [1024 * int(words[1]) for words in lines if words[0] == "MemAvailable:"]
    root = Path("/sys/fs/cgroup")
    files = [root / "memory/memory.limit_in_bytes"]
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        files += [root / group / "memory.max" for group in (own, *own.parents)]
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # Without a limit it says "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _obstacle_in_library(settings: Settings, method: str) -> str:
    if not (method == "bitsandbytes" or settings.get("quant_method") in AUTO_QUANTIZER_MAPPING):
        return f"transformers has no quantizer for {method}"
    # It expands its weights at the first pass, so installing its package would not help.
    if method == "compressed-tensors":
        return ONLY_DEQUANTISED
    try:
        quantizer = quantizer_for(settings)
    except Exception as error:  # noqa: BLE001 (each quantizer has its own errors)
        return f"transformers cannot run them here ({summarise(error)})"
    return ONLY_DEQUANTISED if getattr(quantizer.quantization_config, "dequantize", False) else ""


def obstacle_to_kernels(
    settings: Settings, stand_in: PreTrainedModel, sizes: Quantised, options: Options
) -> str:
    """Why they cannot be run, as far as that shows before any weight is read. Empty if they can."""
    if options.random_weights:
        return "--random-weights loads no checkpoint"
    if not options.wants_kernels:
        return "a traced or compiled layer cannot run them"
    if cause := options.kernel_obstacle or _obstacle_in_library(settings, sizes.method):
        return cause
    # A library may hold the weights twice while it loads them.
    needed = 2 * sum(sizes.bytes_by_weight.get(one, one.nbytes) for one in stand_in.parameters())
    if needed > (available := _available_bytes()):
        return (
            f"loading it may take {size_text(needed)}, and this machine has "
            f"{size_text(available)} available"
        )
    return ""
