"""Eager layers for generation, against the tokens and the caches of transformers' `generate`."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from shardprof_export.eager import templates
from shardprof_export.errors import ExportError
from shardprof_export.options import read_shapes
from support import eager, tiny_models

PROMPTS = [[(7 * n * n + 11 * n + user) % 110 + 5 for n in range(13)] for user in (0, 27)]
TOKENS = 6
TODAYS = (
    *("qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "nemotron_h", "llama4_text", "gpt_oss"),
    *("deepseek_v3", "glm_moe_dsa", "mamba2", "prophetnet"),
)
# The first set does not generate in transformers itself. docs/eager.md lists the second.
NOT_RUN = {"gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody"}
REFUSED = {
    "blt": "its blocks share their state",
    "cpmant": "it keeps no cache",
    "deepseek_v4": "the size of its cache cannot be foreseen",
    "openai-gpt": "it keeps no cache",
    "recurrent_gemma": "the size of its cache cannot be foreseen",
    "reformer": "the size of its cache cannot be foreseen",
    "rwkv": "its blocks share their state",
    "xlm": "it keeps no cache",
    "xlnet": "it keeps no cache",
}


def generated(model, count=TOKENS, **inputs):
    """The greedy tokens, and the cache that holds all but the last."""
    inputs = {name: torch.as_tensor(value) for name, value in inputs.items()}
    if "input_ids" in inputs:
        inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    options = {"max_new_tokens": count, "do_sample": False, "use_cache": True}
    output = transformers.GenerationMixin.generate(
        model, **inputs, **options, return_dict_in_generate=True
    )
    return output.sequences[0, -count:].tolist(), output.past_key_values


def assert_splits_in_three(model, folder, count=TOKENS):
    expected = [generated(model, count, input_ids=[prompt]) for prompt in PROMPTS]
    manifest = eager.export(model, folder)
    stages = eager.stages_of(manifest, folder, 3)
    assert eager.generate(stages, PROMPTS, count) == [tokens for tokens, _ in expected]
    cache_bytes = eager.cache_bytes(expected[0][1])
    assert eager.listed_cache_bytes(manifest, len(PROMPTS[0]) + count - 1) == cache_bytes
    held = sum(eager.storage_bytes(stage.call("cache", [], copies=False)) for stage in stages)
    assert held == len(PROMPTS) * cache_bytes
    assert_takes_any_workload(stages, PROMPTS[0])
    return manifest


def assert_takes_any_workload(stages, prompt):
    """A profile times a stage at batches and contexts that no prompt has led to."""
    values = [torch.tensor([prompt])]
    for stage in stages:
        following = stage.call("prefill", values, 0)
        for batch, context in ((1, 2), (3, 40)):
            given = stage.call("tokens_of", values, batch, context, 5)
            stage.call("hold", [], batch, context)
            outputs = stage.call("decode", given, 0, context)
            assert any(len(one) == batch for one in outputs)
            assert all(one.isfinite().all() for one in outputs)
        values = following


@pytest.mark.parametrize("kind", TODAYS)
def test_three_stages_give_the_tokens_and_hold_the_cache_of_transformers(kind, tmp_path):
    assert_splits_in_three(tiny_models.build(kind), tmp_path / "layers")


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(set(tiny_models.CAUSAL_TYPES) - NOT_RUN))
def test_so_they_do_for_every_causal_model_that_is_not_refused(kind, tmp_path):
    model = tiny_models.build(kind)
    if kind not in REFUSED:
        assert_splits_in_three(model, tmp_path / "layers")
        return
    generated(model, input_ids=PROMPTS[:1])
    with pytest.raises(ExportError, match=f"cannot be split for generation: {REFUSED[kind]}"):
        eager.export(model, tmp_path / "layers")


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(NOT_RUN))
def test_the_others_do_not_generate_by_themselves_in_transformers(kind):
    with pytest.raises((ValueError, AttributeError)):
        generated(tiny_models.build(kind), input_ids=PROMPTS[:1])


def test_a_window_that_the_export_has_not_reached_is_still_counted(tmp_path):
    model = tiny_models.build("gemma3_text", sliding_window=20)
    manifest = assert_splits_in_three(model, tmp_path / "layers", count=12)
    assert {layer["cache"].get("window") for layer in manifest["layers"]} == {None, 20}


def test_blocks_that_share_a_cache_stay_together_and_their_own_inputs_cross_the_cuts(tmp_path):
    model = tiny_models.build("gemma4_text")
    config = model.config
    layers = eager.export(model, tmp_path / "layers")["layers"]
    # The two last blocks read the caches of the two before them.
    assert [layer["structure"]["blocks"] for layer in layers] == [0, 1, 1, 4, 0]
    per_layer = ["batch", "tokens", config.num_hidden_layers, config.hidden_size_per_layer_input]
    assert per_layer in [spec["shape"] for spec in layers[1]["outputs"]]
    assert len(layers[-1]["inputs"]) == 1


def test_a_recurrent_block_has_a_fixed_state_and_no_bytes_for_a_token(tmp_path):
    model = tiny_models.build("qwen3_5_text")
    cache = generated(model, input_ids=PROMPTS[:1])[1]
    layers = eager.export(model, tmp_path / "layers")["layers"]
    assert layers[1]["cache"] == {"tensors": [], "state_bytes": eager.cache_bytes(cache.layers[0])}
    assert "state_bytes" not in layers[2]["cache"]


def with_inputs(model, folder, arrays):
    np.savez(folder / "prompt.npz", **arrays)
    return eager.export(model, folder / "layers", shapes=read_shapes(folder / "prompt.npz"))


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "smolvlm"])
def test_a_tower_is_layers_and_the_answer_follows_the_picture(kind, tmp_path):
    model = tiny_models.build_other(kind)
    tiny_models.save_with_processor(model, tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype="u1"))
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "w7 w9"}]}]
    text = processor.apply_chat_template(question, add_generation_prompt=True)
    arrays = dict(processor(text=[text], images=[[picture]], return_tensors="pt"))
    expected, _ = generated(model, **arrays)
    manifest = with_inputs(model, tmp_path, arrays)
    prompt = manifest["generation"]["prompt_start"]
    assert prompt == arrays["input_ids"][0].tolist()
    stages = eager.stages_of(manifest, tmp_path / "layers", 3)
    assert eager.generate(stages, [prompt] * 2, TOKENS) == [expected] * 2
    assert_takes_any_workload(stages, prompt)
    seeing = [layer for layer in manifest["layers"] if "vis" in layer["name"]]
    assert sum(layer["kind"] == "block" for layer in seeing) >= 2


def test_made_up_pictures_take_the_tokens_that_the_processor_gives_them(tmp_path):
    model = tiny_models.build_other("qwen3_vl")
    tiny_models.save_with_processor(model, tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    grid = processor.image_processor(Image.new("RGB", (64, 32)))["image_grid_thw"]
    manifest = eager.export(
        model, tmp_path / "layers", (str(tmp_path),), images=2, image_size=(32, 64)
    )
    each = grid.prod() // model.config.vision_config.spatial_merge_size**2
    assert manifest["generation"]["prompt_start"].count(model.config.image_token_id) == 2 * each


def test_whisper_runs_its_encoder_once_and_keeps_what_it_attends_to(tmp_path):
    model = tiny_models.build_other("whisper")
    config = model.config
    shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
    features = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected, cache = generated(model, input_features=features)
    manifest = with_inputs(model, tmp_path, {"input_features": features})
    stages = eager.stages_of(manifest, tmp_path / "layers", 3)
    start = manifest["generation"]["prompt_start"]
    assert eager.generate(stages, [start] * 2, TOKENS) == [expected] * 2
    fixed = sum(layer["cache"].get("state_bytes", 0) for layer in manifest["layers"])
    assert fixed == eager.cache_bytes(cache.cross_attention_cache)
    assert eager.listed_cache_bytes(manifest, TOKENS) == eager.cache_bytes(cache)
    # The first stage is all of the encoder, which hands a new token on untouched.
    token = torch.tensor([[5], [6]])
    assert [one.tolist() for one in stages[0].call("decode", [token], 0, 9)] == [token.tolist()]


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_reads_the_prompt_and_the_decoder_answers(kind, tmp_path):
    assert_splits_in_three(tiny_models.build_other(kind), tmp_path / "layers")


def test_a_failure_in_the_models_own_code_names_the_module(tmp_path):
    model = tiny_models.build("qwen3_5_text")
    model.model.layers[2].mlp.act_fn.forward = lambda hidden: hidden[99]
    with pytest.raises(ExportError, match=r"fails in model.layers.2.mlp.act_fn \(IndexError at"):
        eager.export(model, tmp_path / "layers")


def test_a_model_with_no_cache_is_refused_with_the_cause(tmp_path):
    with pytest.raises(ExportError, match="keeps no cache"):
        eager.export(tiny_models.build("openai-gpt"), tmp_path / "layers")


@pytest.mark.parametrize(
    ("sizes", "at_40"), [((5, 7, 11), 40), ((11, 15, 23), 81), ((5, 6, 6), 6), ((4, 4, 4), 4)]
)
def test_a_size_is_fitted_by_a_line_that_may_level_off(sizes, at_40):
    points = [templates.Point(1, 1, context) for context in (5, 7, 11)]
    formula = templates.fit(sizes, points, exact=True)
    assert templates.size_at(formula, templates.Point(1, 1, 40)) == at_40


def test_a_size_that_grows_in_steps_is_not_fitted():
    points = [templates.Point(1, 1, context) for context in (5, 7, 11)]
    with pytest.raises(templates.IndescribableError):
        templates.fit((1, 1, 2), points, exact=True)
