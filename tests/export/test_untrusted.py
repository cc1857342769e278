"""Code that comes with a model runs only on request. Here it leaves a mark when it does."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from transformers import dynamic_module_utils

BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
CODE = """
import pathlib, torch, transformers
pathlib.Path("mark").touch()

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(config.vocab_size, 4)
        self.post_init()

    def forward(self, input_ids):
        return self.table(input_ids)
"""
AUTO_MAP = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


@pytest.fixture
def with_code(tmp_path, save_model, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))

    def write(**changes):
        save_model("BertModel", **BERT)
        (tmp_path / "saved/own.py").write_text(CODE)
        path = tmp_path / "saved/config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": AUTO_MAP} | changes))

    return write


def test_own_code_needs_the_flag(export_source, with_code):
    with_code(model_type="own", architectures=["OwnModel"])
    assert "--trust-remote-code" in export_source("saved", "--random-weights").error()
    assert not Path("mark").exists()

    module, _ = export_source("saved", "--random-weights", "--trust-remote-code").load()
    assert module.original_name == "OwnModel"
    assert Path("mark").exists()


def test_a_built_in_class_is_used_in_place_of_own_code(export_source, with_code):
    with_code()
    assert export_source("saved").load()[0].original_name == "BertModel"
    assert not Path("mark").exists()


def test_a_tokenizers_own_code_needs_the_flag(export_source, with_code):
    with_code(auto_map={})
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    Path("saved/tokenizer_config.json").write_text(json.dumps(settings))
    Path("text").write_text("words")
    line = export_source("saved", "--text=text", "--inputs-output=x.npz").error()
    assert "--trust-remote-code" in line
    assert not Path("mark").exists()


def test_pickled_weights_give_tensors_only(export_source, save_model):
    weights = save_model("BertModel", **BERT).state_dict()
    Path("saved/model.safetensors").unlink()
    torch.save(weights, "saved/pytorch_model.bin")
    export_source("saved").load()

    torch.save({**weights, "extra": Marker()}, "saved/pytorch_model.bin")
    assert "could run code" in export_source("saved").error()
    assert not Path("mark").exists()


def test_a_pt2_file_is_not_unpickled(export_source):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2, 3),)), "plain.pt2")
    torch.save(Marker(), "marker")
    with zipfile.ZipFile("plain.pt2") as plain, zipfile.ZipFile("marked.pt2", "w") as marked:
        for name in plain.namelist():
            swap = "sample_inputs" in name
            marked.writestr(name, Path("marker").read_bytes() if swap else plain.read(name))
    assert "--trust-remote-code" in export_source("marked.pt2").error()
    assert not Path("mark").exists()
