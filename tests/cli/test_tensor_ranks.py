"""Tensor parallelism through the real programs, with two ranks on gloo."""

import json

from support import decoders, tiny_models
from support.product import read_yaml

QUICK = ("-i", 2, "--warmup-passes", 1, "--distinct", "-p", 12, "-n", 5, "-o", "results.yml")


def test_two_stages_of_two_ranks_give_the_models_tokens_with_half_of_its_weights(shardprof):
    model = tiny_models.build("qwen2", num_attention_heads=4, num_key_value_heads=2)
    model.save_pretrained(shardprof.folder / "model")
    line = shardprof.run(
        "profile", "-m", "model", *QUICK, "--tensor-parallel", "1,3", status=2
    ).stderr
    assert "--tensor-parallel 3 does not divide the 4 attention heads" in line
    assert not shardprof.results_path.exists()

    shardprof.run("profile", "-m", "model", *QUICK, "--threads", 1, "--tensor-parallel", "1,2")
    whole = read_yaml(shardprof.results_path)
    (share,) = whole["shares"]
    block, own = whole["profile_data"][1], share["profile_data"][1]
    norms = 2 * 4 * model.config.hidden_size
    assert block["weights_bytes"] - norms == 2 * (own["weights_bytes"] - norms)
    assert block["kv_bytes_per_token"] == 2 * own["kv_bytes_per_token"]
    assert [one["bytes"] for one in own["collectives"]] == [4 * model.config.hidden_size] * 2
    assert share["runtime"]["collectives"][-1]["all_reduce_time"] > 0

    hosts = ("--stages", 1, "--devices-per-host", 4, "--tensor-parallel", 2)
    plan = shardprof.json("plan", "results.yml", *hosts, "--partition", "1,3,4,6", "--users", 2)
    assert [stage["host"] for stage in plan["stages"]] == ["host-0:0-1", "host-0:2-3"]
    (shardprof.folder / "plan.json").write_text(json.dumps(plan))
    found = shardprof.json("verify", "--plan", "plan.json", "--oversubscribe", "--microbatches", 2)
    assert (found["outputs_match"], found["original_matches"]) == (True, True)
    assert found["tokens"] == [decoders.generate(model, prompt, 5)[0] for prompt in found["prompt"]]
    # Each stage has two users, a block with a window of 8, and one with all 16 tokens.
    caches = [stage["kv_cache_bytes"] for stage in found["measured"]["stages"]]
    assert caches == [2 * (8 + 16) * own["kv_bytes_per_token"]] * 2


def test_a_fleet_measures_the_shares_that_its_plans_need(ranks, shardprof):
    model = tiny_models.build("llama", num_attention_heads=4, num_key_value_heads=2)
    model.save_pretrained(shardprof.folder / "model")
    flags = ("-m", "model", *QUICK[:-1], "out", "--type", "board", "--threads", 1)
    shardprof.finish(ranks.start("fleet", *flags, "--tensor-parallel", 2))
    whole = ranks.output("results-board.yml")
    (share,) = whole["shares"]
    per_token = [one["profile_data"][1]["kv_bytes_per_token"] for one in (whole, share)]
    assert per_token[0] == 2 * per_token[1] > 0
    hosts = ("--cluster", "out/cluster.yml", "--interconnect", "10GB/s")
    assert shardprof.json("plan", *hosts, "--tensor-parallel", 2)["tensor_parallel"] == 2
