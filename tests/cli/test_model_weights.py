"""Rows have the weights that the user's model has: in their own type, and all of them."""

import json
import re

import pytest
import torch
import transformers
from torch import nn
from torch.jit._script import script

from support import decoders, quantised
from support.profiles import write_yaml

QUICK = ["--threads", 1, "-i", 1, "--warmup-passes", 1, "-o", "results.yml"]
GENERATE = ["-p", 4, "-n", 2, *QUICK]


def total_bytes(shardprof):
    return sum(row["weights_bytes"] for row in shardprof.rows().values())


def test_a_checkpoint_keeps_its_type_and_a_resumed_profile_its_files(shardprof):
    model = decoders.build("qwen3").bfloat16()
    model.save_pretrained(shardprof.folder / "model")
    stored = sum(weight.nbytes for weight in model.parameters())
    shardprof.run("profile", "-m", "./model", *GENERATE)
    assert (shardprof.results()["dtype"], total_bytes(shardprof)) == ("torch.bfloat16", stored)

    shardprof.results_path.unlink()
    shardprof.run("profile", "-m", "./model", *GENERATE, "--dtype", "float32", "-L", 2)
    # As format 2 was released, a file did not say how its model was exported.
    results = shardprof.results()
    for key in ("model_source", "export_dtype", "config_hash", "checkpoint"):
        results["settings"].pop(key, None)
    write_yaml(shardprof.results_path, results)
    shardprof.run("profile", "-m", "./model", *GENERATE)
    assert (shardprof.results()["dtype"], total_bytes(shardprof)) == ("torch.float32", 2 * stored)


def test_a_quantised_checkpoint_has_its_own_size_and_no_speed(shardprof):
    decoders.save(shardprof.folder / "model", "qwen3")
    stored = quantised.quantise(shardprof.folder / "model", "fp8")
    table = shardprof.run("profile", "-m", "./model", *GENERATE, "--distinct").stdout
    assert total_bytes(shardprof) == stored
    assert any("same_as" in row for row in shardprof.rows().values())
    assert "fp8 timed as a stand-in" in table
    assert not re.search(r"tokens/s|total .*\d [mu]?s ", table)

    flags = ["results.yml", "--stages", 2, "--users", 4]
    plan = shardprof.json("plan", *flags)
    assert plan["stand_in"]
    assert max(stage["load"] for stage in plan["stages"]) == 1
    assert not re.search(r'(?<!transfer)_s": [\d[]', json.dumps(plan))
    shardprof.run("show", "results.yml", "--html", "page.html", "--stages", 2)
    for text in (
        shardprof.run("plan", *flags).stdout,
        (shardprof.folder / "page.html").read_text(),
        shardprof.run("verify", *flags, "--microbatches", 2, "--oversubscribe").stdout,
    ):
        assert "the kernels for fp8 were not run" in text
        assert not re.search("(?i)tokens/s|first token", text)
    assert "not known" in shardprof.error("plan", *flags, "--max-tpot", "1s", status=2)
    assert "only stand in" in shardprof.error("plan", *flags, "--emit", "stages")


@pytest.mark.parametrize("runtime", ["torchscript", "aoti"])
def test_a_forward_pass_of_a_quantised_checkpoint_counts_it_too(shardprof, runtime):
    decoders.save(shardprof.folder / "model", "qwen3", num_hidden_layers=1)
    stored = quantised.quantise(shardprof.folder / "model", "awq")
    shardprof.run("profile", "-m", "./model", "--seq-len", 4, "-b", 2, "--runtime", runtime, *QUICK)
    # A forward pass also holds its rotary frequencies, and a few constants.
    assert stored <= total_bytes(shardprof) <= stored + 200


def test_a_vision_tower_is_where_each_consumer_has_it(shardprof):
    text = decoders.build("qwen3", head_dim=128).config.to_dict()
    vision = {"depth": 1, "hidden_size": 512, "intermediate_size": 512, "out_hidden_size": 32}
    config = transformers.Qwen3VLConfig(
        text_config={
            key: text[key] for key in text if key.endswith(("size", "heads", "layers", "dim"))
        },
        vision_config=vision | {"deepstack_visual_indexes": []},
        architectures=["Qwen3VLForConditionalGeneration"],
    )
    config.save_pretrained(shardprof.folder / "model")
    with torch.device("meta"):
        model = transformers.Qwen3VLForConditionalGeneration(config)
    tower = sum(weight.nbytes for weight in model.model.visual.parameters())
    shardprof.run("profile", "-m", "./model", "--random-weights", *GENERATE)
    assert total_bytes(shardprof) == sum(weight.nbytes for weight in model.parameters())
    assert shardprof.rows()[1]["unused_bytes"] == tower

    def holds_tower(consumer):
        flags = ["--stages", 2, "--users", 2, "--runtime-memory", "0", "--cuts-for", consumer]
        stages = shardprof.json("plan", "results.yml", *flags)["stages"]
        return [stage["memory_bytes"] > tower for stage in stages]

    results = shardprof.results()
    for row in results["profile_data"]:
        row["overhead_bytes"] = row["compiled_bytes"] = 0
    write_yaml(shardprof.results_path, results)
    assert holds_tower("vllm") == [True, False]
    assert holds_tower("sglang") == [True, True]
    assert not any(holds_tower("layers"))


class WithSpareHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        self.spare = nn.Linear(4, 100)
        self.tied = nn.Linear(4, 4, bias=False)
        self.tied.weight = self.blocks[0].weight

    def forward(self, x):
        return self.blocks(x)


def test_every_parameter_of_any_model_is_in_one_row(shardprof):
    model = WithSpareHead()
    script(model).save(shardprof.folder / "model.pt")
    shardprof.run("profile", "-M", "model.pt", "-s", 4, *QUICK)
    assert total_bytes(shardprof) == sum(weight.nbytes for weight in model.parameters())
    assert sum(row.get("unused_bytes", 0) for row in shardprof.rows().values()) == 500 * 4


def test_blocks_stay_with_the_cache_that_they_read(shardprof):
    transformers.Gemma4TextConfig(
        hidden_size=32,
        intermediate_size=32,
        vocab_size=64,
        num_hidden_layers=8,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=64,
        global_head_dim=16,
        num_kv_shared_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 4,
        architectures=["Gemma4ForCausalLM"],
    ).save_pretrained(shardprof.folder / "model")
    shardprof.run("profile", "-m", "./model", "--random-weights", "--seq-len", 4, "-b", 1, *QUICK)
    flags = ["results.yml", "--stages", 3, "--runtime-memory", "100MB", "--format", "vllm"]
    counts = shardprof.run("plan", *flags).stdout.partition("=")[2].split(",")
    assert int(counts[-1]) == 6
