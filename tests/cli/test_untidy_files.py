"""Results, manifests and configs as people and other programs save them."""

import json
import re

import pytest
import yaml
from torch import nn

from support.product import FIXTURES, ROOT, error_line

RESULTS = (FIXTURES / "results-v1.yml").read_text()

SAVED_AS = {
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "comments": lambda text: "# mine\n" + text.replace("\n", "  # why\n"),
    "sorted keys": lambda text: yaml.safe_dump(yaml.safe_load(text)),
    "quoted numbers": lambda text: re.sub(
        r"(batch_size|layer|layers|time|memory|limit|iterations): ([\d.e-]+)", r'\1: "\2"', text
    ),
    "short exponents": lambda text: text.replace("2.0e-05", "2e-05"),
    "json": lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
}


@pytest.mark.parametrize("style", SAVED_AS)
def test_each_kind_of_file_reads_the_same(shardprof, style):
    def save(name, text):
        (shardprof.folder / name).write_text(SAVED_AS[style](text), encoding="utf-8", newline="")

    save("saved.yml", RESULTS)
    expected = shardprof.run("show", FIXTURES / "results-v1.yml").stdout
    assert shardprof.run("show", "saved.yml").stdout == expected

    shardprof.save_layers(nn.Embedding(100, 4), nn.ReLU())
    save("layers/manifest.yml", (FIXTURES / "manifest-v1.yml").read_text())
    save("config.yml", "model_name: 模型 😀\nlayer_end: 1\niterations: 3\n")
    shardprof.profile("--config", "config.yml")
    assert (shardprof.results()["model_name"], shardprof.results()["batch_size"]) == ("模型 😀", 2)
    assert [len(samples) for samples in shardprof.samples().values()] == [3]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("- layer: 2", "- layer: 1", "a duplicate row for layer 1; the first is on line 55"),
        ("- layer: 2", "- layer: 4", "layer must be a whole number from 1 to 3"),
        ("time: 0.25", "time: .nan", "time must be a finite number"),
        ("time: 0.25", "time: -0.25", "time must be a number that is not negative"),
        ("time: 0.25", "time: 0,25", "time must be a number with a decimal point"),
        ("samples: [0.25]", "samples: [0,25]", "with a decimal point, not a comma"),
        ("samples: [2.0e-05,", "samples: [0,00002, 2.0e-05,", "not a comma"),
        ("shape_out: [[5, 4]]", "shape_out: [5, 4]", "shape_out must be a list of lists"),
        ("memory: 0.008192", "memory: [1", "not valid YAML"),
    ],
)
def test_a_bad_value_gets_the_file_line_and_cause(shardprof, old, new, cause):
    shardprof.results_path.write_text(RESULTS.replace(old, new, 1))
    line = shardprof.error("show", "results.yml")
    number = RESULTS[: RESULTS.index(old)].count("\n") + 1 + ("YAML" in cause)
    assert line.startswith(f"error: results.yml: line {number}: ")
    assert cause in line


@pytest.mark.parametrize("name", ["yes", "1.0", "a: b", "null", "2024-01-01", "1:30", "a\u2028 b"])
def test_a_name_comes_back_as_text_and_paths_may_hold_any_script(shardprof, name):
    shardprof.save_layers(nn.ReLU(), name="мои слои")
    shardprof.results_path = shardprof.folder / "結果 1.yml"
    shardprof.profile("-M", "мои слои", "-m", name, "-s", "(2, 3)", "-i", 1)
    assert shardprof.results()["model_name"] == name


def test_a_file_past_the_size_limit_is_refused_unread(shardprof):
    with shardprof.results_path.open("wb") as file:
        file.truncate(10**10)
    assert "larger than the limit of 128 MB" in shardprof.error("show", "results.yml")


def test_a_run_that_would_outgrow_the_limits_is_refused_before_it_starts(shardprof):
    shardprof.save_layers(*[nn.ReLU()] * 5)
    assert "lower -i" in error_line(shardprof.profile("-s", 1, "-i", 10**6, status=2))


def configured(shardprof, text, *flags, status=0):
    (shardprof.folder / "config.yml").write_text(text)
    return shardprof.profile("--config", "config.yml", *flags, status=status)


class Sum(nn.Module):
    def forward(self, a, b):
        return a + b


def test_every_flag_is_a_config_key(shardprof):
    flags = set(re.findall(r"--([a-z-]+)", shardprof.run("profile", "--help-all").stdout))
    for flag in flags - {"help", "config"}:
        key = flag.replace("-", "_")
        assert f"line 1: {key} is blank" in error_line(configured(shardprof, f"{key}:", status=2))
    assert len(flags) > 20


def test_flags_win_over_the_config(shardprof):
    shardprof.save_layers(Sum())
    config = """
        results-yml: elsewhere.yml
        shape_input: [[2, 3], "1x3:float32"]
        mode: [individual, range]
        batch_size: 5
        iterations: 7
        no_warmup: true
        memory_budget: 2 GiB
        spawn: exec
    """
    configured(shardprof, config, "-b", 3)
    settings = shardprof.results()["settings"]
    assert [settings[key] for key in ("iterations", "warmup_passes", "spawn")] == [7, 0, "exec"]
    assert (shardprof.results()["batch_size"], list(shardprof.ranges())) == (3, [(1, 1)])
    assert shardprof.rows()[1]["shape_in"] == [[2, 3], [1, 3]]

    shardprof.results_path.unlink()
    configured(shardprof, config, "--warmup-passes", 1, "--mode", "range", "-s", 4, "-s", 1)
    assert shardprof.results()["settings"]["warmup_passes"] == 1
    assert (shardprof.rows(), shardprof.ranges()[1, 1]["shape_in"]) == ({}, [[4], [1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bach_size: 4", "unknown key 'bach_size'; did you mean batch_size?"),
        ("batch_size: 0", "not a whole number from 1"),
        ("threads: [1, 2]", "must be one value"),
        ("force: maybe", "force must be true or false"),
        ("spawn: thread", "thread not in {fork,exec}"),
        ("memory_budget: 1,5GB", "is not a size"),
        ("i: 3", "repeats or contradicts"),
    ],
)
def test_a_bad_config_gets_the_line_and_cause(shardprof, text, message):
    line = error_line(configured(shardprof, f"iterations: 2\n{text}\n", status=2))
    assert line.startswith("error: config.yml: line 2: ")
    assert message in line


@pytest.mark.parametrize("example", sorted((ROOT / "configs/sweeps").glob("*.yml")), ids=str)
def test_the_example_configs_are_valid(shardprof, example):
    # The device is checked right after the options, and before any model is needed.
    assert "cannot use cuda:99" in shardprof.error("profile", "--config", example, "-d", "cuda:99")
