"""A quantised checkpoint runs in its own modules where it can, and has a stand-in elsewhere."""

import json

import pytest
import transformers
from bitsandbytes import functional
from bitsandbytes.nn import modules
from safetensors.torch import load_file

from shardprof_export import cli, compiled, export
from shardprof_export.eager import generation, kernels
from shardprof_export.errors import ExportError
from shardprof_export.hf import quantised as checkpoints
from support import decoders, eager, quantised

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
PROMPTS = [[5, 9, 2, 7, 11], [3, 8, 8, 1, 20]]


@pytest.fixture(autouse=True)
def _never_compiling():
    """BitNet's functions are marked for torch.compile."""
    with compiled.never_compiling():
        yield


def save(folder, method, **settings):
    decoders.save(folder / "model", "qwen2", **SIZES)
    quantised.quantise_for_real(folder / "model", method, **settings)


def run_export(folder, *flags, runtime="auto"):
    """Returns the manifest."""
    layers = folder / "layers"
    layers.mkdir()
    paths = ["--source", folder / "model", "-o", layers, "--eager-output", layers]
    export.run(cli._parse([*map(str, paths), "--generation", "--runtime", runtime, *flags]))
    manifest = json.loads((layers / "manifest.json").read_text())
    stored = json.loads((folder / "model/config.json").read_text())["quantization_config"]
    assert manifest.get("quantisation") or manifest["kernels"] == stored["quant_method"]
    return manifest


def own_tokens(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", device_map="cpu")
    return [decoders.generate(model, prompt, 4)[0] for prompt in PROMPTS]


def tokens_of(stages):
    """One user at a time, since a batch rounds differently in 16 bits."""
    found = []
    for prompt in PROMPTS:
        found += eager.generate(stages, [prompt], 4)
        for stage in stages:
            stage.call("forget", [])
    return found


def assert_stand_in(manifest, cause):
    assert manifest["quantisation"]
    (warning,) = (text for text in manifest["warnings"] if "stand in for" in text)
    assert cause in warning


@pytest.mark.parametrize("method", [*quantised.BITSANDBYTES, "bitnet"])
def test_stages_hold_their_own_packed_weights_and_pick_the_models_tokens(tmp_path, method):
    save(tmp_path, method)
    manifest = run_export(tmp_path)
    assert "quantisation" not in manifest
    assert manifest["dtype"] == "torch.bfloat16"
    assert "cannot run the kernels for bit" in manifest["why_eager"]

    stored = load_file(tmp_path / "model/model.safetensors")
    # These two are settings. In the default type of its products, float32, 4-bit widens a bias.
    notes = ("quant_state", "weight_format")
    widened = sum(one.nbytes for key, one in stored.items() if key.endswith("bias"))
    least = sum(one.nbytes for key, one in stored.items() if not any(n in key for n in notes))
    counted = sum(layer["weights_bytes"] for layer in manifest["layers"])
    shared = sum(sum(layer["shared_weights"].values()) for layer in manifest["layers"]) // 2
    assert least <= counted - shared <= least + widened + 64

    stages = eager.stages_of(manifest, tmp_path / "layers", len(manifest["layers"]))
    assert tokens_of(stages) == own_tokens(tmp_path)
    for stage, layer in zip(stages, manifest["layers"], strict=True):
        weights = stage.server._model.weights.values()
        assert eager.storage_bytes(weights) <= layer["weights_bytes"] + 4 * len(weights)


def test_a_weight_that_its_cpu_repacks_can_be_put_in_again(tmp_path, monkeypatch):
    save(tmp_path, "nf4")
    manifest = run_export(tmp_path, runtime="eager")

    def multiply(given, weight, bias, quant_state):
        assert quant_state.packing_format_for_cpu
        data, state = functional._convert_weight_packed_for_cpu_inverse(weight.data, quant_state)
        product = given @ functional.dequantize_4bit(data, state).to(given.dtype).T
        functional._convert_weight_packed_for_cpu(data, state)
        assert weight.shape == (state.shape[0], state.shape[1] // 2)
        return product if bias is None else product + bias

    monkeypatch.setattr(modules, "has_avx512bf16", lambda: True)
    monkeypatch.setattr(modules.bnb, "matmul_4bit", multiply)
    expected = own_tokens(tmp_path)
    (stage,) = eager.stages_of(manifest, tmp_path / "layers", 1)
    for _ in range(2):
        assert tokens_of([stage]) == expected
        stage.call("move_to", [], "cpu")


@pytest.mark.parametrize(
    ("runtime", "flag", "cause"),
    [
        ("torchscript", None, "a traced or compiled layer"),
        ("auto", "--random-weights", "--random-weights"),
        ("auto", "--accelerated", "for a GPU"),
    ],
)
def test_some_flags_keep_the_stand_in(tmp_path, runtime, flag, cause):
    save(tmp_path, "int8")
    assert_stand_in(run_export(tmp_path, *filter(None, [flag]), runtime=runtime), cause)


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("fp8", "only dequantise"),
        ("compressed-tensors", "only dequantise"),
        ("awq", "gptqmodel"),
        ("nvfp4", "no quantizer for nvfp4"),
        ("nf4", "transformers cannot load"),  # This one lacks its tables.
    ],
)
def test_what_transformers_cannot_run_has_a_stand_in_of_its_stored_size(tmp_path, method, cause):
    decoders.save(tmp_path / "model", "llama", tie_word_embeddings=False, num_hidden_layers=2)
    stored = quantised.quantise(tmp_path / "model", method)
    manifest = run_export(tmp_path, runtime="eager")
    assert_stand_in(manifest, cause)
    sizes = (
        one.get("model_weights", {"bytes": one["weights_bytes"]}) for one in manifest["layers"]
    )
    assert sum(size["bytes"] for size in sizes) == stored


def test_weights_that_are_unpacked_as_they_load_have_a_stand_in(tmp_path):
    save(tmp_path, "bitnet", linear_class="autobitlinear")
    assert_stand_in(run_export(tmp_path, runtime="eager"), "only dequantise")


def refuse(*_):
    raise ExportError("its blocks share their state; do something else")


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "cause"),
    [
        (checkpoints, "_available_bytes", lambda: 1000, "loading it may take"),
        (generation, "save", refuse, "(its blocks share their state)"),
        (kernels, "convert", refuse, "cannot be cut"),
    ],
)
def test_auto_goes_back_to_a_trace(tmp_path, monkeypatch, owner, name, replacement, cause):
    save(tmp_path, "bitnet")
    monkeypatch.setattr(owner, name, replacement)
    manifest = run_export(tmp_path)
    assert_stand_in(manifest, cause)
    assert "why_eager" not in manifest


def test_a_profile_has_a_speed_and_verify_matches_the_original(shardprof):
    save(shardprof.folder, "nested fp4")
    quick = ["--threads", 1, "-i", 1, "--warmup-passes", 1, "-o", "results.yml"]
    profiled = shardprof.run("profile", "-m", "./model", "-p", 4, "-n", 2, *quick)
    assert "a trace cannot run the kernels for bitsandbytes" in profiled.stderr
    assert "tokens/s" in profiled.stdout
    flags = ["--stages", 2, "--users", 2, "--microbatches", 2, "--oversubscribe"]
    verified = shardprof.run("verify", "results.yml", *flags)
    assert "The layers match the original model" in verified.stdout
