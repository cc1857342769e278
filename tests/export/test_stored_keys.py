"""Checkpoints whose keys are not just those of their model."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardprof_export import sources, weights
from shardprof_export.options import Options

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 600}
TEXT = SIZES | {"intermediate_size": 24}
IDS = torch.arange(12).view(3, 4)
INNER = "_fsdp_wrapped_module._checkpoint_wrapped_module."


def rewrite(rename, file="model.safetensors", *, sharded=False):
    """Saves the checkpoint again under other keys. It leaves out those for which there is none."""
    path = Path("saved/model.safetensors")
    tensors = {rename(key): value.clone() for key, value in load_file(path).items() if rename(key)}
    path.unlink()
    files = {key: f"{n % 2}-{file}" if sharded else file for n, key in enumerate(tensors)}
    for name in set(files.values()):
        own = {key: value for key, value in tensors.items() if files[key] == name}
        (torch.save if name.endswith(".bin") else save_file)(own, f"saved/{name}")
    if sharded:
        index = {"metadata": {}, "weight_map": files}
        Path(f"saved/{file}.index.json").write_text(json.dumps(index))


def within_blocks(key):
    return "_fsdp_wrapped_module." + re.sub(r"(layers\.\d\.)", rf"\1{INNER}", key)


@pytest.mark.parametrize(
    ("class_name", "rename", "file", "sharded"),
    [
        ("LlamaForCausalLM", "_orig_mod.{}".format, "model.safetensors", False),
        ("LlamaForCausalLM", "module.{}".format, "pytorch_model.bin", False),
        ("LlamaForCausalLM", "base_model.model.{}".format, "pytorch_model.bin", True),
        ("LlamaForCausalLM", within_blocks, "model.safetensors", False),
        ("MixtralForCausalLM", "module._orig_mod.{}".format, "model.safetensors", False),
        ("GPT2LMHeadModel", "model.{}".format, "model.safetensors", False),
    ],
)
def test_the_names_of_wrappers_are_removed(
    export_source, save_model, class_name, rename, file, sharded
):
    model = save_model(class_name, **TEXT, num_key_value_heads=2)
    rewrite(rename, file, sharded=sharded)
    module, _ = export_source("saved", "--seq-len=4").load()
    torch.testing.assert_close(module(IDS), model(IDS).logits)


def test_references_to_shards_have_the_stored_keys(save_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("LlamaForCausalLM", **TEXT)
    rewrite(lambda key: f"module.{within_blocks(key)}", sharded=True)
    model = sources.load("saved", Options())
    ((_, key),) = model.weights.sources[model.module.model.layers[1].mlp.up_proj.weight].pieces
    assert key == f"module._fsdp_wrapped_module.model.layers.1.{INNER}mlp.up_proj.weight"


def test_they_are_removed_from_a_model_that_must_be_loaded_whole(export_source, save_model):
    model = save_model("LlamaForCausalLM", **TEXT)
    rewrite("module.{}".format)
    token = weights.LOADS_WHOLE.set(True)
    outcome = export_source("saved", "--seq-len=4")
    weights.LOADS_WHOLE.reset(token)
    torch.testing.assert_close(outcome.load()[0](IDS), model(IDS).logits)


def test_lora_weights_among_the_keys_are_not_dropped(export_source, save_model):
    save_model("LlamaForCausalLM", **TEXT)
    rewrite(lambda key: key.replace("q_proj.", "q_proj.lora_A.default."))
    assert "holds LoRA weights" in export_source("saved").error()


def test_one_missing_weight_is_refused(export_source, save_model):
    save_model("LlamaForCausalLM", **TEXT)
    rewrite(lambda key: key != "lm_head.weight" and key)
    assert "lacks lm_head.weight; correct" in export_source("saved").error()


def test_a_model_that_was_saved_without_its_pooler_has_none(export_source, save_model):
    model = save_model("BertModel", **TEXT)
    rewrite(lambda key: "pooler" not in key and key)
    outcome = export_source("saved", "--seq-len=4")
    torch.testing.assert_close(outcome.load()[0](IDS), model(IDS).last_hidden_state)
    assert outcome.stderr == ""
