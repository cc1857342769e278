"""Values as people type them, in flags, config files, cluster files and Python."""

import pytest
import torch
from torch import nn

import shardprof as api
from gguf_models import Shape, write_model
from support import llama
from support.product import error_line
from support.profiles import MB, write_generation_profile, write_yaml

PLAN = ("plan", "results.yml", "--stages", 1)


@pytest.fixture
def decoder(shardprof):
    write_generation_profile(shardprof.results_path, 2)
    return shardprof


@pytest.mark.parametrize(
    ("flag", "typed", "meant"),
    [
        ("--context", "8k", 8192),
        ("--context", "32K", 32768),
        ("--context", "8000", 8000),
        ("--prompt", "1.5k", 1536),
        ("--gen", "1k", 1024),
        ("--memory", "2000000000", "2GB"),
        ("--format", "VLLM", "vllm"),
        ("--format", "Json", "json"),
        ("--cuts-for", "SGLang", "sglang"),
        ("--objective", "LATENCY", "latency"),
    ],
)
def test_another_spelling_gives_the_same_plan(decoder, flag, typed, meant):
    plan = (*PLAN, "--memory", "9GB", "--runtime-memory", "1MB", flag)
    assert decoder.run(*plan, typed).stdout == decoder.run(*plan, meant).stdout


def test_a_million_tokens_are_1024_k(decoder):
    assert "1048576" in decoder.run(*PLAN, "-c", "1M", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-c", "8.000"], "nothing between the thousands"),
        (["-c", "8,000"], "nothing between the thousands"),
        (["--users", "1.000"], "nothing between the thousands"),
        (["-c", "1.1k"], "8k for 8192"),
        (["--users", "1k"], "not a whole number"),
        (["--add", "1.000"], "must start with a number of hosts"),
        (["--memory", "24"], "needs a unit, as in 24MB or 24GB"),
        (["--memory", "24576"], "needs a unit"),
        (["--runtime-memory", "0.5"], "needs a unit"),
    ],
)
def test_a_value_that_may_mean_two_things_is_refused(decoder, flags, cause):
    assert cause in decoder.error(*PLAN, *flags, status=2)


@pytest.mark.parametrize("flags", [["-s", 4, "-b", "1,024"], ["-s", "1,024"]])
def test_a_thousands_comma_is_not_taken_for_a_list(shardprof, flags):
    shardprof.save_layers(nn.ReLU())
    assert "1,024" in error_line(shardprof.profile(*flags, status=2))


def test_a_size_may_be_zero(decoder):
    def needed(size):
        return decoder.json(*PLAN, "--runtime-memory", size)["stages"][0]["memory_bytes"]

    assert needed("5MB") - needed(0) == 5 * MB


def test_a_cluster_files_count_is_never_misread(decoder):
    (decoder.folder / "c.yml").write_text("types: {a: {results: results.yml, hosts: 1.000}}")
    assert "hosts must be a whole number" in decoder.error("plan", "--cluster", "c.yml")


def test_python_takes_the_same_spellings(decoder):
    assert api.plan(decoder.results_path, stages=1, context="8k").data["context"] == 8192
    with pytest.raises(api.UsageError, match="needs a unit"):
        api.plan(decoder.results_path, stages=1, memory=24)


@pytest.mark.parametrize(
    ("typed", "passed"),
    [
        ("bf16", ["--dtype=bfloat16"]),
        ("BF16", ["--dtype=bfloat16"]),
        (torch.bfloat16, ["--dtype=bfloat16"]),
        ("fp16", ["--dtype=float16"]),
        ("half", ["--dtype=float16"]),
        ("fp32", ["--dtype=float32"]),
        ("Auto", []),
    ],
)
def test_the_exporter_is_given_a_types_own_name(shardprof, typed, passed):
    python = shardprof.folder / "python"
    python.write_text('#!/bin/sh\necho "$@" > arguments\nexit 1\n')
    python.chmod(0o755)
    shardprof.env["SHARDPROF_PYTHON"] = str(python)
    shardprof.run("export", "mine:Net", "--dtype", typed, "--seq-len", "2k", "-o", "m.pt", status=1)
    words = (shardprof.folder / "arguments").read_text().split()
    assert [word for word in words if word.startswith("--dtype")] == passed
    assert "--seq-len=2048" in words


def test_devices_and_choices_are_taken_in_any_case(shardprof):
    shardprof.save_layers(nn.ReLU())
    shardprof.profile("-s", "4:FP16", "-d", "CPU", "--mode", "Individual, RANGE", "--dtype", "auto")
    assert shardprof.results()["settings"]["device"] == "cpu"
    assert shardprof.results()["dtype"] == "torch.float16"
    assert list(shardprof.ranges()) == [(1, 1)]
    verify = ("verify", "results.yml", "--stages", 1, "--microbatches", 2, "--devices", "Cpu")
    assert shardprof.json(*verify)["places"][0]["device"] == "cpu"
    assert "cannot use cuda:99" in shardprof.error("profile", "-d", "CUDA:99")


def test_a_config_file_takes_the_same_spellings(shardprof):
    model = write_model(shardprof.folder / "model.gguf", Shape())
    keys = {"cache_type_k": "Q8_0", "cache_type_v": "fp16", "context": "0.5k", "device": "CPU"}
    write_yaml(shardprof.folder / "c.yml", keys)
    llama.profile(shardprof, model, "--config", "c.yml")
    settings = shardprof.results()["settings"]
    assert (settings["cache_type_k"], settings["cache_type_v"]) == ("q8_0", "f16")
    assert shardprof.results()["generation"]["context"] == 512
