"""Folders of transformers models, of every kind of input."""

import json
import re

import pytest
import torch
import transformers

from shardprof_export import quiet, sources, trace
from shardprof_export.options import Options

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"intermediate_size": 24, "vocab_size": 50}
LLAMA = TEXT | {"num_key_value_heads": 1}
GPT2 = SIZES | {"vocab_size": 50, "n_positions": 20}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 50}
VIT = SIZES | {"intermediate_size": 24, "image_size": 16, "patch_size": 8}
BART = {"d_model": 16, "vocab_size": 5000, "pad_token_id": 1, "max_position_embeddings": 12} | {
    f"{side}_{key}": 2
    for side in ("encoder", "decoder")
    for key in ("layers", "attention_heads", "ffn_dim")
}
WHISPER = BART | {"num_mel_bins": 4, "max_source_positions": 5, "max_target_positions": 7}
WAV2VEC2 = TEXT | {
    "conv_dim": [4],
    "conv_stride": [2000],
    "conv_kernel": [10],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}

# class: configuration, the shapes of its inputs, the fields of its output
MODELS = {
    "BertModel": (TEXT, {"input_ids": [128]}, ["last_hidden_state", "pooler_output"]),
    "BertForQuestionAnswering": (TEXT, {"input_ids": [128]}, ["start_logits", "end_logits"]),
    "RobertaForMaskedLM": (TEXT | {"max_position_embeddings": 22}, {"input_ids": [20]}, ["logits"]),
    "GPT2LMHeadModel": (GPT2, {"input_ids": [20]}, ["logits"]),
    "LlamaForCausalLM": (LLAMA, {"input_ids": [128]}, ["logits"]),
    "MistralForCausalLM": (LLAMA | {"sliding_window": 4}, {"input_ids": [128]}, ["logits"]),
    "TrOCRForCausalLM": (BART, {"input_ids": [12]}, ["logits"]),
    "BloomForCausalLM": (SIZES | {"vocab_size": 50}, {"input_ids": [128]}, ["logits"]),
    "T5ForConditionalGeneration": (
        T5,
        {"input_ids": [128], "decoder_input_ids": [128]},
        ["logits"],
    ),
    "BartModel": (BART, {"input_ids": [12], "decoder_input_ids": [12]}, ["last_hidden_state"]),
    "WhisperForConditionalGeneration": (
        WHISPER,
        {"input_features": [4, 10], "decoder_input_ids": [7]},
        ["logits"],
    ),
    "Wav2Vec2ForCTC": (WAV2VEC2, {"input_values": [80000]}, ["logits"]),
    "ViTForImageClassification": (VIT, {"pixel_values": [3, 16, 16]}, ["logits"]),
    "CLIPModel": (
        {"text_config": TEXT, "vision_config": VIT},
        {"input_ids": [77], "pixel_values": [3, 16, 16]},
        ["logits_per_image", "logits_per_text"],
    ),
}


def batch(metadata, size=5):
    return {
        item["name"]: torch.randint(item["limit"], (size, *item["shape"]))
        if "limit" in item
        else torch.randn(size, *item["shape"])
        for item in metadata["inputs"]
    }


def shapes(metadata):
    return {item["name"]: item["shape"] for item in metadata["inputs"]}


@pytest.mark.parametrize("class_name", MODELS)
def test_computes_what_the_model_does(export_source, save_model, class_name):
    config, inputs, fields = MODELS[class_name]
    model = save_model(class_name, **config)
    outcome = export_source("saved")
    module, metadata = outcome.load()
    assert (outcome.stderr, shapes(metadata)) == ("", inputs)
    assert set(metadata) == {"name", "inputs", "config_hash"}
    assert model.state_dict().keys() <= module.state_dict().keys()

    tensors = batch(metadata)
    expected = tuple(model(**tensors)[field] for field in fields)
    torch.testing.assert_close(module(**tensors), expected if len(fields) > 1 else expected[0])


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("LlamaForCausalLM", LLAMA),
        ("GPT2LMHeadModel", GPT2),
        ("MistralForCausalLM", LLAMA | {"sliding_window": 4}),
        ("GPTJForCausalLM", GPT2 | {"rotary_dim": 4}),
        ("TrOCRForCausalLM", BART),
        ("MPNetModel", TEXT),
        ("DebertaV2Model", TEXT),
    ],
)
def test_no_mask_is_handed_from_block_to_block(save_model, tmp_path, class_name, config):
    save_model(class_name, **config)
    model = sources.load(str(tmp_path / "saved"), Options(seq_len=7))
    with quiet.libraries():
        graph = trace.trace(model).inlined_graph
    torch._C._jit_pass_lower_all_tuples(graph)

    def in_second_block(node):
        return re.search(r"\.(h|layers?|block)\.1\b", node.scopeName())

    made_before = [
        value.type().sizes()
        for node in filter(in_second_block, graph.nodes())
        for value in node.inputs()
        if value.type().kind() == "TensorType"
        and value.node().kind() != "prim::Constant"
        and not in_second_block(value.node())
    ]
    assert [2, 7, 16] in made_before
    assert [2, 1, 7, 7] not in made_before


def test_a_mask_made_from_the_tokens_stays(export_source, tmp_path):
    (tmp_path / "padded.py").write_text(f"""
import transformers
bert = transformers.BertModel(transformers.BertConfig(**{TEXT | {"vocab_size": 5000}}))
def encode(ids):
    return bert(ids, attention_mask=ids != 0).pooler_output
""")
    module, _ = export_source("padded:encode", "--shape=6:int64").load()
    padded = torch.tensor([[5, 6, 7, 0, 0, 0]])
    torch.testing.assert_close(module(padded), module(padded[:, :3]))


def test_tied_weights_stay_tied(export_source, save_model):
    save_model("GPT2LMHeadModel", **GPT2)
    module, _ = export_source("saved", "--dtype=bfloat16").load()
    assert module.lm_head.weight.dtype == torch.bfloat16
    assert module.lm_head.weight.data_ptr() == module.transformer.wte.weight.data_ptr()


def test_half_precision_weights_become_float32_if_asked(export_source, save_model, tmp_path):
    save_model("ViTModel", **VIT).half().save_pretrained(tmp_path / "saved")
    module, metadata = export_source("saved", "--dtype=float32").load()
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}
    assert metadata["inputs"][0]["dtype"] == "torch.float32"


def test_a_config_alone_gives_seeded_weights(export_source, tmp_path):
    transformers.LlamaConfig(**LLAMA).save_pretrained(tmp_path / "llama")
    assert "--random-weights" in export_source("llama").error()
    module, _ = export_source("llama", "--random-weights").load()
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    torch.testing.assert_close(dict(module.named_parameters()), dict(model.named_parameters()))


def test_a_classifier_that_needs_an_end_token_takes_any_ids(export_source, save_model):
    model = save_model("BartForSequenceClassification", **BART)
    module, _ = export_source("saved").load()
    assert module(torch.full((4, 12), 9)).shape == (4, 3)
    sentence = torch.tensor([[0, 9, 8, 2, *[1] * 8]])
    torch.testing.assert_close(module(sentence), model(sentence).logits)


def test_images_have_the_preprocessors_size_or_the_given_one(export_source, save_model, tmp_path):
    save_model("ViTModel", **VIT)
    settings = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 24}}
    (tmp_path / "saved/preprocessor_config.json").write_text(json.dumps(settings))
    assert shapes(export_source("saved").load()[1]) == {"pixel_values": [3, 32, 24]}
    assert shapes(export_source("saved", "--shape=3,8,8").load()[1]) == {"pixel_values": [3, 8, 8]}


def test_one_stack_of_an_encoder_decoder(export_source, save_model):
    model = save_model("WhisperForConditionalGeneration", **WHISPER).model
    encoder, metadata = export_source("saved#model.encoder").load()
    audio = batch(metadata)
    torch.testing.assert_close(encoder(**audio), model.encoder(**audio).last_hidden_state)
    assert encoder.state_dict().keys() == model.encoder.state_dict().keys()

    decoder, metadata = export_source("saved#model.decoder").load()
    assert shapes(metadata) == {"input_ids": [7], "encoder_hidden_states": [5, 16]}
    tensors = batch(metadata)
    torch.testing.assert_close(decoder(**tensors), model.decoder(**tensors).last_hidden_state)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["saved", "--seq-len=21"], "use --seq-len 20 or less"),
        (["saved", "--shape=21"], "use --seq-len 20 or less"),
        (["saved", "--shape=4", "--shape=4"], "takes input_ids, but there are 2 shapes"),
        (["saved", "--shape=4,x"], "`4,x` is not a shape"),
        (["saved#transformr"], "the nearest are transformer"),
        (["saved#transformer.h"], "never calls saved#transformer.h"),
        (["saved/config.json"], "give the folder that holds"),
        (["."], "has no config.json"),
        (["./absent"], "neither a folder nor a name"),
    ],
)
def test_wrong_request(export_source, save_model, arguments, expected):
    save_model("GPT2LMHeadModel", **GPT2)
    assert expected in export_source(*arguments).error()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model_type": "gpt99"}, "does not know the model_type of saved (gpt99)"),
        ({"vocab_size": 60}, "has the wrong shape for transformer.wte.weight"),
        ({"n_layer": 9}, "lacks transformer.h.2."),
        ({"architectures": ["GPT2ForRewardModel"]}, "GPT2LMHeadModel is another model"),
    ],
)
def test_config_that_does_not_fit(export_source, save_model, tmp_path, change, expected):
    save_model("GPT2LMHeadModel", **GPT2)
    path = tmp_path / "saved/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert expected in export_source("saved").error()
