"""The comparison of a pipeline's tokens with those of the original model."""

import json

import pytest

from shardprof_export import original
from shardprof_export.model import Model
from shardprof_export.options import Options
from support import decoders

PROMPT = [5, 9, 17, 33]


def compare(folder, build, tokens):
    (folder / "question.json").write_text(json.dumps({"prompt": PROMPT, "tokens": tokens}))
    return original.compare(lambda: Model("tiny", module := build(), (), module), Options(), folder)


@pytest.mark.parametrize("family", decoders.FAMILIES)
def test_a_models_own_tokens_match_and_one_other_token_does_not(tmp_path, family):
    model = decoders.build(family)
    tokens, _ = decoders.generate(model, PROMPT, 12)
    assert compare(tmp_path, lambda: model, tokens) == {}
    wrong = (tokens[-1] + 1) % decoders.VOCABULARY
    difference = f"token 12 is {wrong}, where the model picks {tokens[-1]}"
    assert compare(tmp_path, lambda: model, [*tokens[:-1], wrong]) == {"difference": difference}


def test_a_model_that_is_built_anew_each_time_is_no_reference(tmp_path):
    models = [decoders.build("llama", initializer_range=spread) for spread in (0.1, 0.2)]
    tokens, _ = decoders.generate(decoders.build("qwen3"), PROMPT, 4)
    assert "other outputs each time" in compare(tmp_path, models.pop, tokens)["obstacle"]
