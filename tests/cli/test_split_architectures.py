"""Blocks are found in small versions of real architectures, with no hints."""

from itertools import pairwise

import pytest
import timm
import torch
import transformers
from torch import nn
from torchvision import models

from support.product import read_yaml

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "intermediate_size": 32, "vocab_size": 40, "use_cache": False}
IDS = torch.randint(40, (2, 6))
IMAGES = torch.randn(2, 3, 32, 32)


class FirstOutput(nn.Module):
    def __init__(self, net, names):
        super().__init__()
        self.net, self.names = net, names

    def forward(self, *inputs):
        return self.net(**dict(zip(self.names, inputs, strict=True)))[0]


def hugging_face(name, inputs, **config):
    model_class = getattr(transformers, name)
    model = FirstOutput(model_class(model_class.config_class(**config)), list(inputs))
    return traced(model, *inputs.values())


def traced(model, *inputs):
    return torch.jit.trace(model.eval(), inputs, check_trace=False)


def layers_of(shardprof, model, *arguments):
    model.save(str(shardprof.folder / "model.pt"))
    shardprof.run("split", "model.pt", "-o", "layers", *arguments)
    manifest = read_yaml(shardprof.folder / "layers/manifest.yml")
    assert not manifest.get("warnings")
    return manifest["layers"]


def kinds(layers):
    """One letter each: embedding, block, head or other."""
    return "".join(layer["kind"][0] for layer in layers)


def names(layers):
    return [layer["name"].removeprefix("net.") for layer in layers]


@pytest.mark.parametrize(
    ("name", "second_half"),
    [
        ("BertForMaskedLM", "bert.encoder.layer.0.intermediate"),
        ("GPT2LMHeadModel", "transformer.h.0.ln_2"),
        ("LlamaForCausalLM", "model.layers.0.post_attention_layernorm"),
        ("GPTNeoXForCausalLM", "gpt_neox.layers.0.post_attention_layernorm"),
    ],
)
def test_a_transformer_is_cut_at_blocks_and_between_attention_and_mlp(shardprof, name, second_half):
    model = hugging_face(name, {"input_ids": IDS}, **TEXT)
    assert kinds(layers_of(shardprof, model)) == "ebbh"
    halves = layers_of(shardprof, model, "--granularity", "sublayer", "-s", "6:int64")
    assert (kinds(halves), names(halves)[2]) == ("ebbbbh", second_half)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_a_frozen_transformer_keeps_its_blocks_and_its_tied_embedding(shardprof, name):
    model = hugging_face(name, {"input_ids": IDS}, **TEXT, tie_word_embeddings=True)
    layers = layers_of(shardprof, torch.jit.freeze(model), "-s", "6:int64")
    assert kinds(layers) == "ebbh"
    assert 40 * 16 * 4 in layers[0]["shared_weights"].values()
    assert layers[0]["shared_weights"].items() <= layers[-1]["shared_weights"].items()


def test_an_encoder_and_a_decoder_have_layers_between_them(shardprof):
    inputs = {"input_ids": IDS, "decoder_input_ids": IDS.clone()}
    model = hugging_face("T5ForConditionalGeneration", inputs, **TEXT, d_ff=8, num_decoder_layers=2)
    layers = layers_of(shardprof, model)
    assert kinds(layers) == "ebboebbh"
    assert layers[5]["modules"] == ["net.decoder.block.0"]


@pytest.mark.parametrize("form", ["traced", "scripted", "frozen"])
def test_blocks_are_found_within_stages(shardprof, form):
    net = models.ResNet(models.resnet.Bottleneck, [2, 1, 3, 1], 4, width_per_group=4).eval()
    model = torch.jit.script(net) if form == "scripted" else traced(net, IMAGES)
    layers = layers_of(shardprof, torch.jit.freeze(model) if form == "frozen" else model)
    assert kinds(layers) == "ebbbbbbbh"
    if form != "frozen":
        assert layers[0]["modules"] == ["conv1", "bn1", "relu", "maxpool"]
        assert names(layers)[1:4] == ["layer1.0", "layer1.1", "layer2.0"]


def test_downsampling_between_stages_is_a_layer(shardprof):
    net = timm.create_model("convnext_atto", depths=(2, 1, 2, 2), dims=(8, 8, 8, 8))
    assert kinds(layers_of(shardprof, traced(net, IMAGES))) == "ebbobobbobbh"


def test_a_scripted_encoder_is_cut_despite_its_checks(shardprof):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    layers = layers_of(shardprof, torch.jit.script(encoder.eval()), "-s", "5,8")
    assert names(layers) == ["layers.0", "layers.1"]


class FixedBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        with torch.no_grad():
            x = self.second(self.first(x))
        return self.head(x)


def test_no_grad_does_not_prevent_a_cut(shardprof):
    layers = layers_of(shardprof, torch.jit.script(FixedBackbone()), "-s", 4)
    assert names(layers) == ["first", "second", "head"]


def test_a_function_is_cut_where_it_is_narrow(shardprof):
    sizes = [8, 64, 4, 64, 64, 6, 64, 8]
    weights = [torch.randn(size) for size in pairwise(sizes)]

    def function(x):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    model = torch.jit.trace(function, torch.randn(2, 8))
    layers = layers_of(shardprof, model, "-s", 8)
    assert [layer["outputs"][0]["shape"][1] for layer in layers] == [4, 6, 8]
    assert names(layers_of(shardprof, model)) == names(layers)
