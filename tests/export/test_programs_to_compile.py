"""Cutting programs of torch.export, as far as that goes without a compiler."""

import json

import pytest
import torch
import transformers
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

from shardprof_export import archive, convert
from shardprof_export.aoti import compiler, split
from shardprof_export.aoti.layer_file import LayerFile
from shardprof_export.errors import ExportError
from shardprof_export.model import Input, Model
from shardprof_export.weights import Weights
from support import decoders
from support.product import PROGRAM, read_yaml

WORKER = str(PROGRAM.with_name("shardprof-worker"))
SMALL = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}


def text(tokens=12):
    return Input("input_ids", torch.int64, (tokens,), limit=50)


def vit():
    config = transformers.ViTConfig(**SMALL, num_hidden_layers=3, image_size=32)
    return transformers.ViTForImageClassification(config), Input("x", torch.float32, (3, 32, 32))


def bert(tokens=12):
    config = transformers.BertConfig(**SMALL, num_hidden_layers=3, vocab_size=50)
    return transformers.BertForMaskedLM(config), text(tokens)


def gpt2():
    return decoders.build("gpt2", use_cache=False), text()


def resnet():
    return ResNet(BasicBlock, [2, 1, 1, 1], num_classes=3), Input("x", torch.float32, (3, 64, 64))


def model_of(module, *inputs):
    return Model("model", module.eval(), inputs, module)


def cut(model, folder, batch_size=2, **cutting):
    folder.mkdir()
    split.save(model, batch_size, split.Cutting(WORKER, **cutting), folder, [])
    return json.loads((folder / archive.MANIFEST_FILE).read_text())


def graphs(folder):
    return [LayerFile(path).graph for path in sorted(folder.glob("*.pt2"))]


@pytest.mark.parametrize(
    ("make", "granularity"),
    [(vit, "sublayer"), (bert, "block"), (gpt2, "block"), (resnet, "block")],
)
def test_the_layers_line_up_with_those_of_torchscript(shardprof, make, granularity):
    model = model_of(*make())
    compiled = cut(model, shardprof.folder / "programs", granularity=granularity)
    script, _ = convert.to_script(model, 2)
    archive.save(script, model.metadata(), shardprof.folder / "model.pt", Weights())
    shardprof.run("split", "model.pt", "-o", "traced", "--granularity", granularity)
    traced = read_yaml(shardprof.folder / "traced/manifest.yml")

    def described(manifest):
        return [
            (layer["name"], layer["kind"], layer["outputs"], sum(layer["shared_weights"].values()))
            for layer in manifest["layers"]
        ]

    assert described(compiled) == described(traced)
    assert len(traced["layers"]) > 4


def test_equal_blocks_have_one_graph_at_any_length(tmp_path):
    for tokens in (12, 20):
        cut(model_of(*bert(tokens)), tmp_path / str(tokens))
    first, *blocks, head = graphs(tmp_path / "12")
    assert len(blocks) == 3
    assert len({first, *blocks, head}) == 3
    assert graphs(tmp_path / "20") == [first, *blocks, head]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        y = self.steps[0](x) + self.total
        y = self.steps[1](y)
        self.total += y.mean(0)
        return self.steps[2](y)


def test_a_buffer_that_changes_stays_in_one_layer(tmp_path):
    model = model_of(Counting(), Input("x", torch.float32, (4,)))
    with pytest.raises(ExportError, match=r"cannot cut before steps.1: .* the buffer total"):
        cut(model, tmp_path / "barred", at=["steps.1"])
    cut(model, tmp_path / "layers", at=["steps.2"])
    files = map(LayerFile, sorted((tmp_path / "layers").glob("*.pt2")))
    assert [file.description["changes_weights"] for file in files] == [True, False]


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_graph_break_names_its_module_and_line(tmp_path):
    model = model_of(nn.Sequential(nn.ReLU(), Branching()), Input("x", torch.float32, (4,)))
    with pytest.raises(ExportError, match=r"breaks in the module 1 .*compile.py:\d+.*torch.cond"):
        cut(model, tmp_path / "layers")


class Baked(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(int(x.shape[0]), -1))


def test_a_batch_size_that_is_baked_in_is_recorded(tmp_path):
    model = model_of(Baked(4, 4), Input("x", torch.float32, (2, 2)))
    assert cut(model, tmp_path / "layers")["fixed_batch_size"] == 2


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if self.doubles(x.shape[0]) else 1)


@pytest.mark.parametrize(
    ("doubles", "exported_at", "least"),
    [(lambda _: True, 1, 0), (lambda n: n > 4, 8, 5), (lambda n: n == 1, 2, 2)],
)
def test_layers_take_the_batch_sizes_for_which_they_are_right(
    tmp_path, doubles, exported_at, least
):
    module = Scaled(4, 4)
    module.doubles = doubles
    manifest = cut(model_of(module, Input("x", torch.float32, (4,))), tmp_path / "l", exported_at)
    assert "fixed_batch_size" not in manifest
    assert LayerFile(tmp_path / "l/layer_001.pt2").arguments[0].smallest == [least, 0]


@pytest.mark.parametrize(
    ("family", "kinds"), [("gpt2", 1), ("phi3", 1), ("mixtral", 1), ("gemma2", 2)]
)
def test_decoders_pass_their_check_with_a_graph_for_each_kind_of_block(tmp_path, family, kinds):
    gemma2 = {"head_dim": 8, "sliding_window": decoders.WINDOW, "attn_implementation": "eager"}
    decoders.export(tmp_path / "layers", family, compiles=True, **(gemma2 if kinds == 2 else {}))
    assert len(set(graphs(tmp_path / "layers"))) == 2 + kinds


@pytest.mark.parametrize(("home", "lack"), [(None, "finds none"), ("/absent", "is no /absent")])
def test_compiling_for_cuda_without_its_toolkit_is_refused(tmp_path, monkeypatch, home, lack):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", home)
    cut(model_of(nn.Linear(4, 4), Input("x", torch.float32, (4,))), tmp_path / "layers")
    layers = [LayerFile(path) for path in tmp_path.glob("layers/*.pt2")]
    with pytest.raises(ExportError, match=f"needs the CUDA toolkit, but .*{lack}.*CUDA_HOME"):
        compiler.compile_layers(layers, "cuda:0", tmp_path)


@pytest.mark.parametrize("generates", [False, True])
def test_only_a_decoder_is_compiled_without_cudnns_attention(tmp_path, monkeypatch, generates):
    seen = []
    monkeypatch.setattr(
        "torch._inductor.aoti_compile_and_package",
        lambda *_, **__: seen.append(torch.backends.cuda.cudnn_sdp_enabled()),
    )
    given = (torch.ones(2),)
    program = torch.export.export(nn.ReLU(), given)
    compiler.compile_package(program, [], given, "cpu", tmp_path, "it", {}, generates=generates)
    assert seen == [not generates]
