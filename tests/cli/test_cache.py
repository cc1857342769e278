"""When the cache is used, when it is not, and `shardprof cache`."""

import shutil

import pytest
import torch
from torch import nn

# Stands in for Python, which takes seconds to start: it hands over a model made beforehand.
EXPORTER = """#!/bin/sh
for flag; do
  case "$flag" in
    --output=*) cp ready.pt "${flag#*=}" ;;
    --dependencies=*) echo "$PWD/library" > "${flag#*=}" ;;
  esac
done
"""


@pytest.fixture
def exports(shardprof):
    """Profiles a source, and tells whether it was exported for that."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    torch.jit.script(model).save(shardprof.folder / "ready.pt")
    (shardprof.folder / "library").write_text("1.0")
    python = shardprof.folder / "python"
    python.write_text(EXPORTER)
    python.chmod(0o755)
    shardprof.env["SHARDPROF_PYTHON"] = str(python)

    def run(source, *flags):
        shardprof.results_path.unlink(missing_ok=True)
        quick = ("-o", "results.yml", "-l", 2, "-s", 2, "-i", 1)
        return "exporting" in shardprof.run("profile", "-m", source, *quick, *flags).stderr

    return run


def test_every_option_that_changes_the_layers_has_its_own_entry(shardprof, exports):
    options = [
        [],
        ["--random-weights"],
        ["--seq-len", 4],
        ["--dtype", "float16"],
        ["--trust-remote-code"],
        ["--granularity", "sublayer"],
        ["--at", "1"],
    ]
    assert all(exports("some/model", *flags) for flags in options)
    assert not exports("some/model", "-b", 3, "--threads", 1)
    assert len(shardprof.run("cache").stdout.splitlines()) == 1 + len(options)


def test_an_entry_is_rebuilt_in_place_when_what_made_it_changes(shardprof, exports):
    (shardprof.folder / "mine").mkdir()
    assert [exports("mine"), exports("./mine/")] == [True, False]
    (shardprof.folder / "mine/config.json").write_text("{}")
    assert [exports("mine"), exports("mine")] == [True, False]
    (shardprof.folder / "library").write_text("2.0")
    assert exports("mine")
    (entry,) = (shardprof.folder / "cache/shardprof").iterdir()
    next(entry.glob("layers/*.pt")).unlink()
    assert exports("mine")


def test_a_callable_is_exported_every_time(exports):
    assert [exports("mine:model"), exports("mine:model")] == [True, True]


def test_cache_lists_and_clears_entries_and_nothing_else(shardprof, exports):
    assert shardprof.run("cache").stdout == ""
    exports("one/model", "--random-weights")
    exports("two/model")
    stranger = shardprof.folder / "cache/shardprof/notes.txt"
    shutil.copy(shardprof.folder / "library", stranger)

    first = shardprof.run("cache", "list").stdout.splitlines()[1].split()
    assert (first[0], first[1], first[-1]) == ("one/model", "2", "--random-weights")
    shardprof.run("cache", "clear", "one/")
    assert not exports("two/model")
    shardprof.run("cache", "clear")
    assert list(stranger.parent.iterdir()) == [stranger]
