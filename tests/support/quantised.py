"""Checkpoints with the tensors that each method of quantising stores. Most have no real values."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

GROUP = 16
E4M3 = torch.float8_e4m3fn


def _zeros(dtype, *shape):
    return torch.zeros(shape).to(dtype)


def _awq(rows, columns):
    return {
        "qweight": _zeros(torch.int32, columns, rows // 8),
        "qzeros": _zeros(torch.int32, columns // GROUP, rows // 8),
        "scales": _zeros(torch.float16, columns // GROUP, rows),
    }


def _gptq(rows, columns):
    packed = {"qweight": _zeros(torch.int32, columns // 8, rows)}
    return _awq(rows, columns) | packed | {"g_idx": _zeros(torch.int32, columns)}


def _fp8(rows, columns):
    scales = _zeros(torch.float32, rows // GROUP, columns // GROUP)
    return {"weight": _zeros(E4M3, rows, columns), "weight_scale_inv": scales}


def _nvfp4(rows, columns):
    return {
        "weight": _zeros(torch.uint8, rows, columns // 2),
        "weight_scale": _zeros(E4M3, rows, columns // GROUP),
        "weight_scale_2": _zeros(torch.float32),
        "input_scale": _zeros(torch.float32),
    }


def _nf4(rows, columns):
    return {
        "weight": _zeros(torch.uint8, rows * columns // 2, 1),
        "weight.absmax": _zeros(torch.float32, rows * columns // 64),
    }


def _int8(rows, columns):
    return {"weight": _zeros(torch.int8, rows, columns), "SCB": _zeros(torch.float32, rows)}


def _packed(rows, columns):
    return {
        "weight_packed": _zeros(torch.int32, rows, columns // 8),
        "weight_scale": _zeros(torch.bfloat16, rows, columns // GROUP),
    }


_FOUR_BITS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
METHODS = {
    "fp8": (_fp8, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP}),
    "gptq": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": GROUP}),
    "nvfp4": (_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}),
    "nf4": (_nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
    "int8": (_int8, {"quant_method": "bitsandbytes", "load_in_8bit": True}),
    "compressed-tensors": (
        _packed,
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _FOUR_BITS}},
            "ignore": ["re:.*lm_head"],
        },
    ),
}


def change_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def save_as(folder, tensors, **settings):
    """Returns the bytes of the tensors."""
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    change_config(folder, dtype="bfloat16", quantization_config=settings)
    return sum(tensor.nbytes for tensor in tensors.values())


def quantise(folder, method, kept=(), **more_settings):
    """Replaces the blocks' matrices, except those in `kept`. Returns the checkpoint's bytes."""
    make, settings = METHODS[method]
    tensors = {}
    for key, weight in load_file(folder / "model.safetensors").items():
        path = key.removesuffix(".weight")
        is_kept = any(name in path for name in (*kept, ".gate.")) or path.endswith(".gate")
        if ".layers." in key and weight.dim() == 2 and not is_kept:
            tensors |= {f"{path}.{name}": part for name, part in make(*weight.shape).items()}
        else:
            tensors[key] = weight.bfloat16()
    return save_as(folder, tensors, **settings | more_settings)


BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested fp4": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


def _ternary(weight):
    """BitNet has four rows of -1, 0 and 1 in each row of bytes."""
    scale = 1 / weight.abs().mean()
    digits = ((weight * scale).round().clamp(-1, 1) + 1).to(torch.uint8).chunk(4)
    packed = sum(rows << 2 * place for place, rows in enumerate(digits))
    return {"weight": packed, "weight_scale": scale.reshape(1).bfloat16()}


def quantise_for_real(folder, method, **more_settings):
    """Replaces a decoder's checkpoint with one that transformers can run."""
    if method in BITSANDBYTES:
        settings = transformers.BitsAndBytesConfig(**BITSANDBYTES[method] | more_settings)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=settings, dtype=torch.bfloat16, device_map="cpu"
        )
        model.save_pretrained(folder)
        return
    tensors = {}
    for key, weight in load_file(folder / "model.safetensors").items():
        if ".layers." in key and weight.dim() == 2:
            path = key.removesuffix(".weight")
            tensors |= {f"{path}.{name}": part for name, part in _ternary(weight).items()}
        else:
            tensors[key] = weight.bfloat16()
    save_as(folder, tensors, quant_method=method, **more_settings)
