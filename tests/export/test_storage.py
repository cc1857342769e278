"""A model keeps the type that it is stored in, and quantised weights count as they are stored."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from shardprof_export import sources
from shardprof_export.errors import ExportError
from shardprof_export.options import Options
from support import decoders, quantised

UNTIED = {"tie_word_embeddings": False}


def load(folder, **options):
    return sources.load(str(folder), Options(generation=True, **options))


def counted_bytes(model):
    sizes = model.quantised.bytes_by_weight
    return sum(sizes.get(weight, weight.nbytes) for weight in model.module.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", ["config", "old config", "safetensors", "shards", "pickle"])
def test_the_type_is_the_stored_one_wherever_that_is_said(tmp_path, way, dtype):
    model = decoders.build("llama").to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="20KB" if way == "shards" else "1GB")
    config = json.loads((tmp_path / "config.json").read_text())
    if way != "config":
        named = config.pop("dtype")
        config |= {"torch_dtype": named} if way == "old config" else {}
    (tmp_path / "config.json").write_text(json.dumps(config))
    if way == "pickle":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert load(tmp_path).module.dtype == dtype
    assert load(tmp_path, random_weights=True).module.dtype == dtype
    assert load(tmp_path, dtype=torch.float32).module.dtype == torch.float32


def test_an_image_has_the_type_of_its_model(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=8, num_attention_heads=1, intermediate_size=8, num_hidden_layers=1
    )
    transformers.ViTModel(config).bfloat16().save_pretrained(tmp_path)
    assert sources.load(str(tmp_path), Options()).inputs[0].dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("method", quantised.METHODS)
def test_the_headers_and_the_config_alone_both_give_the_stored_size(tmp_path, method, family):
    decoders.save(tmp_path, family, **UNTIED)
    stored = quantised.quantise(tmp_path, method)
    assert counted_bytes(load(tmp_path)) == stored
    (tmp_path / "model.safetensors").unlink()
    assert counted_bytes(load(tmp_path, random_weights=True)) == stored


@pytest.mark.parametrize(
    ("method", "listed"),
    [
        ("awq", {"modules_to_not_convert": ["layers.1"]}),
        ("fp8", {"ignored_layers": ["model.layers.1.self_attn", "model.layers.1.mlp"]}),
        ("nvfp4", {"ignore": ["lm_head", "model.layers.1.*"]}),
        ("compressed-tensors", {"ignore": ["lm_head", r"re:.*layers\.1\..*"]}),
    ],
)
def test_modules_that_a_config_leaves_out_keep_their_size(tmp_path, method, listed):
    decoders.save(tmp_path, "llama", **UNTIED)
    stored = quantised.quantise(tmp_path, method, kept=["layers.1."], **listed)
    (tmp_path / "model.safetensors").unlink()
    assert counted_bytes(load(tmp_path, random_weights=True)) == stored


def test_mxfp4_is_for_the_experts_alone(tmp_path):
    sizes = {"intermediate_size": 64, "head_dim": 8, "num_local_experts": 4}
    decoders.save(tmp_path, "gpt_oss", **sizes, **UNTIED)
    tensors = {}
    for key, weight in load_file(tmp_path / "model.safetensors").items():
        if weight.dim() < 3:
            tensors[key] = weight.bfloat16()
            continue
        experts, inputs, outputs = weight.shape
        scales = torch.zeros(experts, outputs, inputs // 32, dtype=torch.uint8)
        tensors[f"{key}_scales"] = scales
        tensors[f"{key}_blocks"] = scales.new_zeros(*scales.shape, 16)
    stored = quantised.save_as(tmp_path, tensors, quant_method="mxfp4")
    assert counted_bytes(load(tmp_path)) == stored
    (tmp_path / "model.safetensors").unlink()
    assert counted_bytes(load(tmp_path, random_weights=True)) == stored


def test_settings_in_the_model_optimizers_own_file_count_too(tmp_path):
    decoders.save(tmp_path, "llama", **UNTIED)
    stored = quantised.quantise(tmp_path, "nvfp4")
    quantised.change_config(tmp_path, quantization_config=None)
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    model = load(tmp_path)
    assert (model.quantised.method, counted_bytes(model)) == ("nvfp4", stored)


def test_an_unknown_method_needs_its_headers(tmp_path):
    decoders.save(tmp_path, "llama", **UNTIED)
    stored = quantised.quantise(tmp_path, "awq", quant_method="novel")
    assert counted_bytes(load(tmp_path)) == stored
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ExportError, match="quantised in novel, whose size does not follow"):
        load(tmp_path, random_weights=True)


def test_quantised_weights_are_not_trained(tmp_path):
    decoders.save(tmp_path, "llama")
    quantised.quantise(tmp_path, "nf4")
    with pytest.raises(ExportError, match="cannot be trained"):
        sources.load(str(tmp_path), Options(trains=True))
