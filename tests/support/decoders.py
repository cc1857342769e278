"""Tiny decoders of transformers with seeded weights, and what transformers makes of them."""

import torch
import transformers

from shardprof_export.archive import MANIFEST_FILE
from shardprof_export.decoder import export as decoder
from shardprof_export.model import Model
from shardprof_export.options import Options

WINDOW = 8
VOCABULARY = 120
POSITIONS = 128
BLOCKS = 4

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": POSITIONS,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # With the usual small weights, a model repeats one token whatever its cache holds.
    "initializer_range": 0.3,
}
_ALTERNATING = ["sliding_attention", "full_attention"] * (BLOCKS // 2)

FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "gpt2": {},
    "phi3": {"sliding_window": WINDOW},
    "gemma3_text": {"head_dim": 8, "sliding_window": WINDOW, "layer_types": _ALTERNATING},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": WINDOW},
}


def build(family, **changes):
    settings = _COMMON | FAMILIES.get(family, {}) | changes
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder, family, **changes):
    model = build(family, **changes)
    model.save_pretrained(folder)
    return model


def generate(model, prompt, count):
    """The greedy tokens, past any end of text, and the cache that holds all but the last."""
    ids = torch.tensor([prompt])
    model.generation_config.eos_token_id = None
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        return_dict_in_generate=True,
    )
    return output.sequences[0, len(prompt) :].tolist(), output.past_key_values


def export(folder, family, *, compiles=False, **changes):
    """The model, and its layers in `folder`. Exporting in this process saves seconds."""
    model = build(family, **changes)
    folder.mkdir()
    capture = decoder.capture_layers(
        Model(family, model, (), model), Options(runtime="aoti" if compiles else "torchscript")
    )
    decoder.save(capture, folder, [])
    (folder / MANIFEST_FILE).replace(folder / "manifest.yml")
    return model


def assert_same_tokens(model, verdict):
    assert verdict["outputs_match"]
    for prompt, tokens in zip(verdict["prompt"], verdict["tokens"], strict=True):
        assert tokens == generate(model, prompt, len(tokens))[0]
