"""Profiling a decoder, and generating with its stages."""

import csv
import shutil
import signal

import pytest
import tokenizers
import transformers
from torch import nn

from support import decoders
from support.product import FIXTURES, error_line, read_yaml, wait_until, warning
from support.profiles import write_yaml

PROMPT = 2 * decoders.WINDOW + 3
LENGTHS = ["-p", PROMPT, "-n", 32, "--threads", 1]
QUICK = [*LENGTHS, "-i", 2, "--warmup-passes", 1]
THREE_STAGES = ["--partition", "1,2,3,4,5,6", "--oversubscribe", "--microbatches", 2]


@pytest.fixture
def llama(shardprof):
    return decoders.export(shardprof.folder / "layers", "llama")


@pytest.mark.parametrize("family", decoders.FAMILIES)
def test_three_stages_give_the_tokens_and_hold_the_cache_of_transformers(shardprof, family):
    model = decoders.export(shardprof.folder / "layers", family)
    shardprof.profile(*QUICK)
    verdict = shardprof.json("verify", "results.yml", *THREE_STAGES, "--users", 3)

    assert [len(ids) for ids in verdict["prompt"] + verdict["tokens"]] == [PROMPT] * 3 + [32] * 3
    assert len({tuple(ids) for ids in verdict["tokens"]}) == 3
    decoders.assert_same_tokens(model, verdict)

    _, cache = decoders.generate(model, verdict["prompt"][0], 33)
    held = [
        layer.keys.untyped_storage().nbytes() + layer.values.untyped_storage().nbytes()
        for layer in cache.layers
    ]
    rows = list(shardprof.rows().values())
    found = [row["kv_bytes_per_token"] * row.get("kv_window", PROMPT + 32) for row in rows]
    assert found == [0, *held, 0]
    for figures in (verdict["predicted"], verdict["measured"]):
        by_stage = [stage["kv_cache_bytes"] for stage in figures["stages"]]
        assert by_stage == [3 * held[0], 3 * (held[1] + held[2]), 3 * held[3]]
        assert figures["tokens_per_s"] == pytest.approx(3 / figures["tpot_s"])
        assert figures["ttft_s"] > 0


def make_batches_slow(shardprof):
    """So that the plan keeps the users in as many groups as it may, whatever was measured."""
    results = shardprof.results()
    for row in results["profile_data"]:
        row["time"] = 0.001
        for point in row["points"]:
            point["time"] = 0.001 * point["batch"] ** 4
    write_yaml(shardprof.results_path, results)


@pytest.mark.parametrize(("partition", "groups"), [("1,6", 2), ("1,3,4,6", 4)])
def test_groups_of_unequal_size_fill_the_ring_without_blocking_it(
    shardprof, llama, partition, groups
):
    shardprof.profile(*QUICK)
    make_batches_slow(shardprof)
    flags = ["--partition", partition, "--oversubscribe", "--microbatches", 2]
    verdict = shardprof.json("verify", "results.yml", *flags, "--users", 11, "-p", 5, "-n", 9)
    assert verdict["groups"] == groups
    decoders.assert_same_tokens(llama, verdict)


def test_a_lone_user_is_verified_on_the_stages_asked_for(shardprof, llama):
    shardprof.profile(*QUICK)
    flags = ["--stages", 3, "--microbatches", 2]
    verdict = shardprof.json("verify", "results.yml", *flags)
    assert len(verdict["measured"]["stages"]) == 3
    decoders.assert_same_tokens(llama, verdict)


def test_one_token_has_a_first_token_and_no_rate(shardprof, llama):
    shardprof.profile("-p", 1, "-n", 1, "-i", 1, "--threads", 1)
    verdict = shardprof.json("verify", "results.yml", *THREE_STAGES)
    decoders.assert_same_tokens(llama, verdict)
    assert verdict["measured"]["tpot_s"] is None
    assert "per token" not in shardprof.run("verify", "results.yml", *THREE_STAGES).stdout


class Noisy(nn.Module):
    def forward(self, hidden, start, keys, values):
        return hidden + 9 * hidden.clone().normal_() + 0 * (start + keys.sum() + values.sum())


@pytest.mark.usefixtures("llama")
def test_tokens_that_are_not_the_unsplit_chains_fail(shardprof):
    shutil.copy(
        shardprof.save_layers(Noisy(), name="noisy") / "layer1.pt",
        shardprof.folder / "layers/layer_002.pt",
    )
    shardprof.profile(*QUICK)
    finished = shardprof.run("verify", "results.yml", *THREE_STAGES, status=1)
    assert "tokens do not match the unsplit chain's: token" in error_line(finished)


def test_a_model_by_name_is_exported_once_and_answers_a_text(shardprof):
    model = decoders.save(shardprof.folder / "tiny", "gpt2")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"wörd{n}": n for n in range(decoders.VOCABULARY)}, "wörd0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(
        shardprof.folder / "tiny"
    )
    runs = [
        shardprof.run("profile", "-m", "tiny", "-p", n, "-i", 1, "-o", f"{n}.yml") for n in (9, 90)
    ]
    assert ["exporting" in run.stderr for run in runs] == [True, False]
    assert read_yaml(shardprof.folder / "90.yml")["generation"]["gen"] == decoders.POSITIONS - 90

    command = ["verify", "9.yml", "--stages", 1, "-n", 4, "--text", "wörd7 wörd9 wörd33"]
    verdict = shardprof.json(*command)
    assert verdict["prompt"] == [[7, 9, 33]]
    decoders.assert_same_tokens(model, verdict)
    assert verdict["text"] == " ".join(f"wörd{n}" for n in verdict["tokens"][0])
    assert shardprof.run(*command).stdout.endswith(f"\n{verdict['text']}\n")

    shardprof.run("export", "tiny", "--generation", "-o", "layers")
    shardprof.profile("-p", 9, "-i", 1)
    assert (
        shardprof.results()["settings"]["model_hash"]
        == read_yaml(shardprof.folder / "9.yml")["settings"]["model_hash"]
    )


@pytest.mark.usefixtures("llama")
def test_a_sweep_resumes_merges_and_compares(shardprof):
    process = shardprof.start_profile(*LENGTHS, "-i", 3000)
    wait_until(shardprof.samples)
    process.send_signal(signal.SIGINT)
    shardprof.finish(process, 130)
    begun = shardprof.rows()[2]
    count = len(begun["timing"]["samples"]) + 3
    shardprof.profile(*LENGTHS, "-i", count)
    row = shardprof.rows()[2]
    assert {len(point["samples"]) for point in row["points"]} == {count}
    for old, new in zip(begun["points"], row["points"], strict=True):
        assert new["samples"][: len(old["samples"])] == old["samples"]
    assert "workload: prompt 19" in error_line(shardprof.profile("-p", 5, "--threads", 1, status=1))

    for name, layers in (("a.yml", ["-L", 3]), ("b.yml", ["-l", 4])):
        shardprof.profile(*QUICK, *layers, "-o", name)
    shardprof.run("merge", "a.yml", "b.yml", "-o", "both.yml")
    assert shardprof.json("plan", "both.yml", "--stages", 2)["tpot_s"] > 0

    slower = shardprof.results()
    (prefill,) = (
        p
        for p in slower["profile_data"][2]["points"]
        if p["phase"] == "prefill" and p["context"] == PROMPT
    )
    prefill.update(time=1.0, samples=[1.0] * count)
    write_yaml(shardprof.folder / "slower.yml", slower)
    shardprof.run("compare", "results.yml", "results.yml", "--fail-over", "10%")
    refusal = shardprof.error("compare", "results.yml", "slower.yml", "--fail-over", "10%")
    assert f"the prefill of {PROMPT}" in refusal
    assert "layer 3's prefill" in refusal


def test_operators_ranges_and_tensors_are_of_one_token(shardprof):
    decoders.export(shardprof.folder / "layers", "mixtral")
    shardprof.profile(*QUICK, "--ops", 50, "--tensors", "--mode", "individual,range")
    block = shardprof.rows()[2]
    attention = 2 * 32 * (32 + 16 + 16 + 32) + 2 * 2 * 32 * decoders.WINDOW
    two_of_four_experts = 2 * 32 * 4 + 2 * 2 * 3 * 32 * 48
    assert block["flops"] == pytest.approx(attention + two_of_four_experts, rel=0.01)
    assert "model.layers.0.mlp.experts" in {op["module"] for op in block["ops"]}
    assert shardprof.ranges()[1, 6]["kv_bytes_per_token"] == 4 * block["kv_bytes_per_token"]
    assert block["peak_bytes"] < max(point["peak_bytes"] for point in block["points"])

    lines = list(
        csv.DictReader(shardprof.run("show", "results.yml", "--format", "csv").stdout.splitlines())
    )
    assert float(lines[1][f"prefill_1_{PROMPT}_time"]) == block["points"][0]["time"]


def test_a_fleet_profiles_and_sends_the_token_round(ranks):
    product = ranks.product
    model = decoders.export(product.folder / "layers", "gemma3_text")
    ranks.names = "abc"
    product.finish(ranks.start("fleet", "-M", "layers", "-o", "out", *QUICK, "--type", "x"))
    assert [row["kv_bytes_per_token"] > 0 for row in ranks.rows("x").values()] == [
        False,
        *[True] * 4,
        False,
    ]
    assert len({row["measured_on"] for row in ranks.rows("x").values()}) > 1
    for partition in ("1,2,3,4,5,6", "1,3,4,6"):
        decoders.assert_same_tokens(model, ranks.verify("--partition", partition, "--users", 3))


@pytest.mark.usefixtures("llama")
@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ([], 2, "give the prompt's length with -p"),
        (["-n", 4], 2, "give the prompt's length with -p"),
        (["-p", 100, "-n", 29], 2, "context of 129 tokens is beyond the 128 positions"),
        (["-p", 9, "-n", 9, "-c", 17], 2, "need a context of 18"),
        (["-p", 9, "-b", 2], 2, "--users sets the largest batch"),
        (["-p", 9, "--users", 4000, "--memory-budget", "20MB"], 1, "the cache of layer 2 for"),
    ],
)
def test_bad_input_is_refused_before_any_work(shardprof, flags, status, cause):
    assert cause in error_line(shardprof.profile(*flags, status=status))
    assert not shardprof.results_path.exists()


def test_a_model_with_no_cache_does_not_generate(shardprof):
    shardprof.save_layers(nn.ReLU())
    for model in ("layers", "layers/layer1.pt"):
        assert "does not generate text" in error_line(
            shardprof.profile("-M", model, "-p", 4, status=2)
        )
    assert "does not generate text" in shardprof.error(
        "profile", "-m", "timm:resnet18", "-p", 4, status=2
    )


def test_results_of_format_2_keep_opening(shardprof):
    plan = shardprof.json("plan", FIXTURES / "results-v2.yml", "--stages", 1, "--users", 2)
    assert plan["stages"][0]["kv_cache_bytes"] == 2 * 128 * (
        2 * decoders.WINDOW + 2 * (PROMPT + 32)
    )
    finished = shardprof.run("plan", FIXTURES / "results-v2.yml", "--stages", 1, "-p", 50)
    assert "profile with -p 50" in warning(finished, "a prompt of 50")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_pretrained_model_answers_as_in_transformers(shardprof, name):
    shardprof.run("profile", "-m", name, "-p", 16, "-n", 16, "-i", 1, "--threads", 1, "-o", "r.yml")
    layers = read_yaml(shardprof.folder / "r.yml")["layers"]
    text = "The capital of France is"
    verdict = shardprof.json(
        "verify", "r.yml", "--partition", f"1,7,8,{layers}", "--text", text, "--microbatches", 2
    )
    assert verdict["prompt"] == [transformers.AutoTokenizer.from_pretrained(name)(text).input_ids]
    decoders.assert_same_tokens(transformers.AutoModelForCausalLM.from_pretrained(name), verdict)
