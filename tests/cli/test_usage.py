"""Exit statuses, and what bad command lines and folders are told."""

import pytest
from torch import nn

from support.product import error_line


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([], "give its shape"),
        (["-s", "3,,4"], "is not a shape"),
        (["-s", 4, "-b", 0], "whole number from 1"),
        (["-s", 4, "-i", "many"], "whole number from 1"),
        (["-s", 4, "-l", 3], "the model has 2 layers"),
        (["-s", 4, "-l", 2, "-L", 1], "is after"),
        (["-s", 4, "--mode", "each"], "individual"),
        (["-s", 4, "--memory-budget", "lots"], "is not a size"),
        (["-s", 4, "--no-warmup", "--warmup-passes", 2], "contradict"),
        (["-s", 4, "--random-weights"], "-M takes a model as it is"),
        (["-s", "4:foo"], "is not a tensor type"),
        (["-s", 4, "-d", "gpu"], "is not a device"),
        (["--fast"], "see `shardprof profile --help`"),
    ],
)
def test_wrong_usage_exits_2_and_writes_nothing(shardprof, flags, advice):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    assert advice in error_line(shardprof.profile(*flags, status=2))
    assert [path.name for path in shardprof.folder.iterdir()] == ["layers"]


def test_help_goes_to_stdout(shardprof):
    assert "profile" in shardprof.run("--help").stdout
    assert "--prompt" in shardprof.run("profile", "--help").stdout
    assert "name a command" in shardprof.error(status=2)


def test_an_absent_device_is_refused_before_any_export(shardprof):
    assert "cannot use cuda:99" in shardprof.error("profile", "-d", "cuda:99")
    assert list(shardprof.folder.iterdir()) == []


def test_a_model_that_is_missing_or_has_no_layers_is_named(shardprof):
    assert "cannot read layers: No such file" in error_line(shardprof.profile("-s", 4, status=1))
    folder = shardprof.save_layers()
    assert "layers has no *.pt files" in error_line(shardprof.profile("-s", 4, status=1))
    (folder / "one.pt").write_text("text")
    assert "one.pt is not" in error_line(shardprof.profile("-s", 4, status=1))


def test_a_manifest_must_list_the_folders_files(shardprof):
    folder = shardprof.save_layers(nn.ReLU(), nn.ReLU())
    (folder / "manifest.yml").write_text("layers: [{file: layer1.pt}]")
    assert "does not list layer2.pt" in error_line(shardprof.profile("-s", 4, status=1))
