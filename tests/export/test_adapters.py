"""Folders with a LoRA adapter, against what PEFT makes of them."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from shardprof_export import cli, dependencies, sources, weights
from shardprof_export.options import Options

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 600}
LLAMA = ("LlamaForCausalLM", SIZES | {"intermediate_size": 24})
GPT2 = ("GPT2LMHeadModel", SIZES)
BERT = ("BertForPreTraining", SIZES | {"intermediate_size": 24})
IDS = torch.arange(12).view(3, 4)
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"0.self_attn.q_proj": 3}}


@pytest.fixture
def tune(save_model, export_source):  # noqa: ARG001 (it sets the working folder)
    """Saves a base in `saved` and an adapter in `tuned`, and returns PEFT's model."""

    def save(base=LLAMA, task="CAUSAL_LM", tokens=None, *, safe=True, **settings):
        save_model(base[0], **base[1])
        if task == "SEQ_CLS":
            kind, head = transformers.AutoModelForSequenceClassification, {"num_labels": 5}
        else:
            kind, head = transformers.AutoModelForCausalLM, {}
        model = kind.from_pretrained("./saved", **head)
        model.resize_token_embeddings(tokens, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=4, **settings))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data.normal_(std=0.2)
        model.save_pretrained("tuned", safe_serialization=safe)
        return model.eval()

    return save


def change_settings(**changes):
    path = Path("tuned/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def trained_bytes(model):
    return sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"safe": False, "use_rslora": True, "lora_dropout": 0.1, **PATTERNS},
        {"target_modules": "all-linear", "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "lm_head"], "tokens": 590},
        {"use_dora": True},
        {"base": GPT2, "bias": "all", "tokens": 610},
        {"base": BERT, "task": "SEQ_CLS"},
    ],
    ids=["scaling", "whole modules", "embedding", "dora", "conv1d", "classifier"],
)
def test_it_computes_and_trains_what_peft_does(export_source, tune, settings):
    model = tune(**settings)
    module, metadata = export_source("tuned", "--seq-len=4").load()
    torch.testing.assert_close(module(IDS), model(IDS).logits)
    assert metadata["inputs"][0]["limit"] == settings.get("tokens", 600)
    module, _ = export_source("tuned", "--seq-len=4", "--train").load()
    assert trained_bytes(module) == trained_bytes(model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("held_bytes", [0, weights.HELD_BYTES])
def test_a_weight_that_it_replaces_is_not_read_from_the_base(tune, monkeypatch, held_bytes):
    expected = tune(target_modules=["embed_tokens"]).get_input_embeddings().weight
    monkeypatch.setattr(weights, "HELD_BYTES", held_bytes)
    model = sources.load("tuned", Options())
    table = model.module.get_input_embeddings().weight
    assert table.equal(expected)
    assert table not in model.weights.sources
    assert model.module.lm_head.weight in model.weights.sources


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_generates(tune, capfd):
    tune(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
    Path("layers").mkdir()
    # The export itself compares its layers with the adapted model.
    assert cli.main(["--source=tuned", "-olayers", "--generation"]) == 0, capfd.readouterr()
    block = torch.jit.load(sorted(Path("layers").glob("*.pt"))[1])
    assert any("q_proj.lora_A" in name for name, _ in block.named_parameters())


def test_both_folders_are_dependencies_wherever_it_is_run_from(tune, tmp_path, monkeypatch):
    tune()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    model = sources.load("../tuned", Options())
    assert [Path(repo).resolve().name for repo in model.repos] == ["saved", "tuned"]
    listed = {Path(line).name for line in dependencies.listing(model).splitlines()}
    assert {"model.safetensors", "adapter_model.safetensors", "adapter_config.json"} <= listed


def test_random_weights_need_only_the_two_configurations(export_source, tune):
    model = tune()
    for path in Path().glob("*/*.safetensors"):
        path.unlink()
    assert "has no adapter_model.safetensors" in export_source("tuned").error()
    module, _ = export_source("tuned", "--seq-len=4", "--train", "--random-weights").load()
    assert trained_bytes(module) == trained_bytes(model)


def test_a_folder_may_hold_both(export_source, tune):
    model = tune()
    change_settings(base_model_name_or_path="/nowhere")
    shutil.copytree("tuned", "saved", dirs_exist_ok=True)
    module, _ = export_source("saved", "--seq-len=4").load()
    torch.testing.assert_close(module(IDS), model(IDS).logits)
    Path("saved/adapter_model.safetensors").unlink()
    module, _ = export_source("saved", "--seq-len=4").load()
    torch.testing.assert_close(module(IDS), model.unload()(IDS).logits)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "has peft_type=PROMPT_TUNING in place of LORA"),
        ({"init_lora_weights": "pissa"}, "has init_lora_weights=pissa, which is not supported"),
        ({"layer_replication": [[0, 2]]}, "has layer_replication, which is not supported"),
        ({"base_model_name_or_path": "/nowhere"}, "(/nowhere) is neither a folder"),
        ({"base_model_name_or_path": None}, "(none given)"),
        ({"r": 3}, "the wrong shape for model.layers.0.self_attn.q_proj.lora_A.weight"),
        ({"target_modules": ["q_proj"]}, "nothing takes its model.layers.0.self_attn.v_proj"),
        ({"target_modules": "all-linear"}, "it lacks model.layers.0.mlp.down_proj.lora_A.weight"),
        ({"target_modules": ["absent"]}, "does not fit its base model"),
    ],
)
def test_what_cannot_be_loaded_is_named(export_source, tune, changes, cause):
    tune()
    change_settings(**changes)
    assert cause in export_source("tuned").error()
