"""The shipped presets give PipeEdge's models and layers."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from shardprof_export import preset, quiet, trace
from shardprof_export.options import Options
from shardprof_export.sources import preset_model

FOLDER = Path(__file__).parents[2] / "configs/models"

# file: name, layers, millions of parameters, tokens, width, outputs
MODELS = {
    "vit-base": ("google/vit-base-patch16-224", 48, 86.6, 197, 768, 1000),
    "vit-large": ("google/vit-large-patch16-224", 96, 304.3, 197, 1024, 1000),
    "vit-huge": ("google/vit-huge-patch14-224-in21k", 128, 658.7, 257, 1280, 21843),
    "bert-base": ("bert-base-uncased", 48, 109.5, 128, 768, 768),
    "bert-large": ("bert-large-uncased", 96, 335.1, 128, 1024, 1024),
    "bert-base-cola": ("textattack/bert-base-uncased-CoLA", 48, 109.5, 128, 768, 2),
    "deit-base": ("facebook/deit-base-distilled-patch16-224", 48, 86.6, 198, 768, 1000),
    "deit-small": ("facebook/deit-small-distilled-patch16-224", 48, 22.1, 198, 384, 1000),
    "deit-tiny": ("facebook/deit-tiny-distilled-patch16-224", 48, 5.7, 198, 192, 1000),
}


def without_weights(chosen):
    with torch.device("meta"):
        return preset_model.load(chosen, Options(random_weights=True))


def shapes_across(graph, cuts):
    """For each cut, the shapes of the values that are live across it, the newest first."""
    nodes = [n for n in graph.nodes() if n.kind() not in {"prim::Constant", "prim::GetAttr"}]
    scopes = [node.scopeName().replace("__module.", "").split("/") for node in nodes]
    starts = [next(i for i, scope in enumerate(scopes) if cut in scope) for cut in cuts]
    assert starts == sorted(starts)
    for start in starts:
        needed = {value.unique() for node in nodes[start:] for value in node.inputs()}
        made = [*list(graph.inputs())[1:], *(v for node in nodes[:start] for v in node.outputs())]
        yield [value.type().sizes()[1:] for value in reversed(made) if value.unique() in needed]


def test_every_preset_is_checked_here():
    assert {path.stem for path in FOLDER.glob("*.yml")} == set(MODELS)


@pytest.mark.parametrize("stem", MODELS)
def test_has_the_name_layers_and_size_of_the_real_model(stem):
    model = without_weights(preset.read(FOLDER / f"{stem}.yml"))
    millions = round(model.module.num_parameters() / 1e6, 1)
    assert (model.name, len(model.cuts) + 1, millions) == MODELS[stem][:3]
    assert set(model.cuts) <= dict(model.module.named_modules()).keys()


@pytest.mark.parametrize("stem", MODELS)
def test_only_the_tensors_that_pipeedge_sends_cross_a_cut(stem):
    *_, tokens, width, outputs = MODELS[stem]
    chosen = preset.read(FOLDER / f"{stem}.yml")
    chosen = replace(chosen, config=chosen.config | {"num_hidden_layers": 2})
    model = without_weights(chosen)
    model.module.to_empty(device="cpu")
    for tensor in (*model.module.parameters(), *model.module.buffers()):
        tensor.detach().zero_()
    with quiet.libraries():
        traced = trace.trace(model)
    graph = traced.inlined_graph

    hidden, wide = [tokens, width], [tokens, 4 * width]
    block = [[hidden, hidden], [hidden], [wide, hidden]]
    assert list(shapes_across(graph, model.cuts)) == [*block, [hidden], *block]
    assert next(graph.outputs()).node().output().type().sizes()[1:] == [outputs]
    attention = graph.findAllNodes("aten::scaled_dot_product_attention")
    assert [node.inputsAt(3).type().kind() for node in attention] == ["NoneType"] * 2
