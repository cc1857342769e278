"""Exporting a decoder's layers: what is taken, and that what would be wrong is refused."""

import json

import pytest
import torch
import transformers
from torch.jit._serialization import load

from shardprof_export import cli
from shardprof_export.decoder import scripted
from support import decoders

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 16,
}


@pytest.fixture
def export(tmp_path, capfd):
    """Gives the exit status and the message."""

    def run(model, *flags):
        model.save_pretrained(tmp_path / "model")
        (tmp_path / "layers").mkdir()
        status = cli.main(
            ["--generation", f"--source={tmp_path}/model", f"-o{tmp_path}/layers", *flags]
        )
        return status, capfd.readouterr().out

    return run


def logits_by_layers(folder, ids, prompt):
    """From the prompt's last token on, with nothing of the exporter's."""
    entries = json.loads((folder / "manifest.json").read_text())["layers"]
    layers = []
    for entry in entries:
        cache = entry["cache"]
        sizes = {"batch": len(ids), "context": cache.get("window", ids.size(1))}
        tensors = [torch.zeros([sizes.get(n, n) for n in one["shape"]]) for one in cache["tensors"]]
        layers.append((load(folder / entry["file"]), tensors))
    for end in range(prompt, ids.size(1) + 1):
        start = 0 if end == prompt else end - 1
        value = ids[:, start:end]
        for layer, tensors in layers:
            value = layer(value, torch.tensor(start), *tensors)
        yield value


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in decoders.FAMILIES),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}),
        ("gptj", {"rotary_dim": 4}),
        ("opt", {"word_embed_proj_dim": 16, "ffn_dim": 16, "init_std": 0.3}),
    ],
)
@pytest.mark.parametrize("prompt", [1, 13])
def test_one_export_gives_the_models_logits_at_any_length(
    export, tmp_path, family, changes, prompt
):
    model = decoders.build(family, **changes)
    assert export(model) == (0, "")
    ids = torch.randint(3, decoders.VOCABULARY, (5, 30))
    cache = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        for end, found in enumerate(logits_by_layers(tmp_path / "layers", ids, prompt), prompt):
            given = ids[:, cache.get_seq_length() : end]
            expected = model(given, past_key_values=cache).logits[:, -1]
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_a_layer_holds_only_its_own_weights(export, tmp_path):
    model = decoders.build("gpt2")
    export(model)
    head = load(tmp_path / "layers/layer_006.pt")
    assert set(head.state_dict()) == {
        "transformer.wte.weight",
        "transformer.ln_f.weight",
        "transformer.ln_f.bias",
    }
    assert not head.code_with_constants[1].const_mapping


def test_a_fault_that_shows_only_beyond_the_window_is_refused(export, monkeypatch):
    whole = scripted._store
    monkeypatch.setattr(
        scripted,
        "_store",
        lambda cache, new, start, window: whole(cache, new, start, window and window - 1),
    )
    status, message = export(decoders.build("gemma3_text", sliding_window=40))
    assert (status, "cannot be exported for generation" in message) == (1, True)


@pytest.mark.parametrize(
    ("make", "flags", "status", "cause"),
    [
        (lambda: decoders.build("mamba"), [], 1, "state-space"),
        (lambda: decoders.build("llama"), ["--context=129"], 2, "beyond the 128 positions"),
        (
            lambda: transformers.GPT2Model(decoders.build("gpt2").config),
            [],
            2,
            "does not generate text, as it is a GPT2Model",
        ),
        (
            lambda: transformers.T5ForConditionalGeneration(
                transformers.T5Config(d_model=8, d_kv=2, d_ff=8, num_layers=1, vocab_size=9)
            ),
            [],
            1,
            "it has an encoder",
        ),
    ],
)
def test_what_cannot_generate_is_refused_with_the_cause(export, make, flags, status, cause):
    found, message = export(make(), *flags)
    assert (found, cause in message) == (status, True), message


def test_the_head_multiplies_a_prompts_last_token_without_copying_its_weight(tmp_path):
    decoders.export(tmp_path / "layers", "qwen3")
    head = load(tmp_path / "layers/layer_006.pt")
    with torch.no_grad(), torch.profiler.profile() as profile:
        head(torch.randn(1, 9, 32), torch.tensor(0))
    assert {"aten::mm", "aten::bmm"} & {event.name for event in profile.events()} == {"aten::mm"}
