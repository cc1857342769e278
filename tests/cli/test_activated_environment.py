"""A model whose code needs the packages of the environment that the user has activated."""

import sys

import pytest

OURS = f"python{sys.version_info.major}.{sys.version_info.minor}"
PROFILE = ("profile", "-m", "mine:build", "-s", 4, "-i", 1, "-o", "results.yml")


def activate(shardprof, variable, python=OURS):
    """Returns its folder of packages, which has `extra`, and a PyTorch that must not be used."""
    prefix = shardprof.folder / "env"
    packages = prefix / "lib" / python / "site-packages"
    packages.mkdir(parents=True)
    (packages / "extra.py").write_text("WIDTH = 7")
    (packages / "torch.py").write_text("raise SystemExit")
    (shardprof.folder / "mine.py").write_text(
        "import extra, torch\ndef build(): return torch.nn.Linear(4, extra.WIDTH)"
    )
    shardprof.env[variable] = str(prefix)
    return packages


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_its_packages_are_used(shardprof, variable):
    activate(shardprof, variable)
    shardprof.run(*PROFILE)
    assert shardprof.rows()[1]["shape_out"] == [[7]]


def test_one_of_another_python_is_named_as_the_python_to_choose(shardprof):
    activate(shardprof, "VIRTUAL_ENV", "python3.8")
    line = shardprof.error(*PROFILE)
    assert "No module named 'extra'" in line
    assert f"set SHARDPROF_PYTHON to {shardprof.folder}/env/bin/python" in line


def test_a_model_is_not_built_from_another_version_of_its_library(shardprof):
    record = activate(shardprof, "VIRTUAL_ENV") / "torchvision-0.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: torchvision\nVersion: 0.1\n")
    (shardprof.folder / "mine.py").write_text(
        "import torchvision\ndef build(): return torchvision.ops.MLP(4, [2])"
    )
    assert "you have activated torchvision 0.1; set SHARDPROF_PYTHON" in shardprof.error(*PROFILE)
