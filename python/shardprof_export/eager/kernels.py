"""Gives a worker's empty model the modules that transformers' quantizer gave the loaded one.

A layer's file holds parameters and buffers, which is all that most methods have. bitsandbytes keeps
its scales elsewhere, so here they become buffers as well, and its modules are pointed at those.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch

from shardprof_export.archive import dtype_named
from shardprof_export.eager import templates

Described = Mapping[str, Any]

_FORMAT = "stored_format"
"""The attribute that has what a module's 4-bit `QuantState` holds beside its tensors."""


def _is_of_bitsandbytes(part: torch.nn.Module, kind: str) -> bool:
    return type(part).__module__.startswith("bitsandbytes.") and type(part).__name__ == kind


def _format_of(state: Any) -> dict[str, Any]:
    return {
        "shape": state.shape and list(state.shape),
        "blocksize": state.blocksize,
        "quant_type": state.quant_type,
        "dtype": str(state.dtype),
    }


def _state_of(stored: Described, **tensors: object) -> object:
    from bitsandbytes.functional import QuantState  # noqa: PLC0415 (other methods do not need it)

    shape = stored["shape"] and torch.Size(stored["shape"])
    settings: Any = {**stored, "shape": shape, "dtype": dtype_named(stored["dtype"])}
    return QuantState(**settings | tensors)  # type: ignore[no-untyped-call]


def bind(part: Any) -> None:
    """Points a module at its weights as they are stored. It does nothing for most modules.

    On some CPUs a 4-bit module repacks its weight at its first call, and notes that in its state.
    So this must follow whenever the weight is given other data.
    """
    if _is_of_bitsandbytes(part, "Linear8bitLt"):
        part.state.CB, part.state.SCB = part.weight, part.SCB
        part.weight.CB = part.weight.SCB = None
    elif _is_of_bitsandbytes(part, "Linear4bit"):
        outer, *inner = getattr(part, _FORMAT)
        tensors = {"absmax": part.absmax, "code": part.code}
        for stored in inner:
            nested = _state_of(stored, absmax=part.nested_absmax, code=part.nested_code)
            tensors |= {"offset": part.offset, "state2": nested}
        part.weight.quant_state = part.quant_state = _state_of(outer, **tensors)
        part.weight.bnb_quantized = True


def expose_scales(root: torch.nn.Module) -> None:
    """Of a loaded model. From then on its weights stay as they are stored."""
    root.state_dict()  # It undoes any repacking.
    part: Any
    for part in root.modules():
        tensors = {}
        if _is_of_bitsandbytes(part, "Linear8bitLt"):
            tensors = {"SCB": part.state.SCB if part.weight.SCB is None else part.weight.SCB}
        elif _is_of_bitsandbytes(part, "Linear4bit"):
            state = part.weight.quant_state
            tensors, formats = {"absmax": state.absmax, "code": state.code}, [_format_of(state)]
            if state.nested:
                tensors |= {"nested_absmax": state.state2.absmax, "nested_code": state.state2.code}
                tensors |= {"offset": state.offset}
                formats.append(_format_of(state.state2))
            setattr(part, _FORMAT, formats)
            part.support_avx512bf16_for_cpu = False  # Each worker repacks for its own CPU.
        for name, tensor in tensors.items():
            part.register_buffer(name, tensor)
        bind(part)


def describe(root: Any, weights: Mapping[str, torch.Tensor]) -> Described:
    """What `convert` needs, of a model whose scales are exposed."""
    parts = root.named_modules()
    return {
        "settings": json.loads(root.hf_quantizer.quantization_config.to_json_string(False)),
        "tensors": {
            name: (str(one.dtype), list(one.shape), isinstance(one, torch.nn.Parameter))
            for name, one in weights.items()
        },
        "formats": {path: getattr(part, _FORMAT) for path, part in parts if hasattr(part, _FORMAT)},
    }


def _reshape(part: torch.nn.Module, name: str, empty: torch.Tensor, *, is_parameter: bool) -> None:
    """A weight keeps its class and its attributes, and stays tied to any other."""
    old = getattr(part, name, None)
    if old is None and is_parameter:
        part.register_parameter(name, torch.nn.Parameter(empty, requires_grad=False))
    elif old is None:
        part.register_buffer(name, empty)
    else:
        new = torch.Tensor._make_subclass(type(old), empty)
        vars(new).update(vars(old))
        torch.utils.swap_tensors(old, new)


def convert(root: Any, described: Described) -> None:
    """Of an unquantised model. Its weights get their loaded types and shapes, but no memory."""
    from shardprof_export.hf import quantised  # noqa: PLC0415 (it takes seconds)

    quantizer = quantised.quantizer_for(described["settings"])
    root.config.quantization_config = quantizer.quantization_config
    with torch.device("meta"):
        quantizer.preprocess_model(
            root,
            dtype=root.dtype,
            device_map=dict(quantised.ON_CPU),
            checkpoint_files=None,
            use_kernels=False,
        )
    for name, (dtype, shape, is_parameter) in described["tensors"].items():
        path, _, own = name.rpartition(".")
        empty = templates.hollow(shape, dtype_named(dtype), torch.device("cpu"))
        _reshape(root.get_submodule(path), own, empty, is_parameter=is_parameter)
    for path, part in root.eval().named_modules():
        if path in described["formats"]:
            setattr(part, _FORMAT, described["formats"][path])
        bind(part)
