"""Sentences become an inputs file that the exported model takes."""

from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
FLAGS = ("--text=text.txt", "--inputs-output=inputs.npz", "--seq-len=4")


@pytest.fixture
def sentences(tmp_path):
    """A text file, and in the folder `saved` a tokenizer that has no pad token."""
    words = {word: index for index, word in enumerate(["?", "end", "a", "b", "é"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="end", padding_side="left"
    )
    tokenizer.save_pretrained(tmp_path / "saved")
    (tmp_path / "text.txt").write_bytes("\ufeffa é\r\n\r\n  \r\nb a b a b".encode())


def arrays():
    with np.load("inputs.npz") as file:
        return {name: torch.from_numpy(file[name]) for name in file}


@pytest.mark.usefixtures("sentences")
@pytest.mark.parametrize("class_name", ["BertForMaskedLM", "LlamaForCausalLM"])
def test_padding_does_not_change_a_sentences_output(export_source, save_model, class_name):
    model = save_model(class_name, **SIZES, intermediate_size=8, pad_token_id=None)
    outcome = export_source("saved", *FLAGS)
    module, metadata = outcome.load()
    assert outcome.stderr == "note: 1 of 2 sentences were cut to 4 tokens; see --seq-len\n"
    assert [item["name"] for item in metadata["inputs"]] == list(arrays())
    assert {name: array.tolist() for name, array in arrays().items()} == {
        "input_ids": [[2, 4, 1, 1], [3, 2, 3, 2]],
        "attention_mask": [[1, 1, 0, 0], [1, 1, 1, 1]],
    }
    torch.testing.assert_close(module(**arrays())[:1, :2], model(torch.tensor([[2, 4]])).logits)


@pytest.mark.usefixtures("sentences")
def test_a_decoder_reads_the_sentence_one_token_late(export_source, save_model):
    model = save_model("T5ForConditionalGeneration", **T5, decoder_start_token_id=7)
    module, _ = export_source("saved", *FLAGS).load()
    assert arrays()["decoder_input_ids"].tolist() == [[7, 2, 4, 0], [7, 3, 2, 3]]
    torch.testing.assert_close(module(**arrays()), model(**arrays()).logits)

    export_source("saved#encoder", *FLAGS).load()
    assert arrays()["attention_mask"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]


@pytest.mark.usefixtures("sentences")
def test_a_preset_keeps_its_one_input(export, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    preset = tiny("bert-base") | {"checkpoint": {"repo": "saved"}}
    export(preset, "--random-weights", *FLAGS).load()
    assert list(arrays()) == ["input_ids"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [(b" \n", "has no sentences"), (b"caf\xe9", "is not UTF-8"), (b"a", "has no tokenizer")],
)
def test_wrong_text_or_no_tokenizer(export_source, save_model, content, expected):
    save_model("BertModel", **SIZES)
    Path("text.txt").write_bytes(content)
    assert expected in export_source("saved", *FLAGS).error()
    assert not Path("inputs.npz").exists()


@pytest.mark.usefixtures("sentences")
def test_a_model_that_cannot_take_the_tokens(export_source, save_model):
    save_model("BertModel", **SIZES | {"vocab_size": 3})
    assert "knows only 3 tokens" in export_source("saved", *FLAGS).error()
    save_model("ViTModel", **SIZES, image_size=16)
    assert "takes pixel_values 3,16,16" in export_source("saved", *FLAGS[:2]).error()
