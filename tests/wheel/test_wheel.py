"""The wheel, installed in a virtual environment beside pip's PyTorch: `make test-wheel`."""

import importlib.metadata
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import shardprof as api
from support import hub
from support.product import PROGRAM, ROOT, answer_of_server, error_line, read_yaml

pytestmark = pytest.mark.wheel

PREFIX = Path(api.__path__[0], "prefix")


@pytest.fixture
def bare(shardprof):
    """With nothing on the path: no compiler, no conda and no Python."""
    shardprof.env["PATH"] = str(shardprof.folder)
    return shardprof


def test_it_profiles_plans_and_verifies_with_the_environments_pytorch(bare):
    assert f"LibTorch {torch.__version__[:4]}" in bare.run("--version").stdout
    model = ["-m", "facebook/deit-tiny-distilled-patch16-224", "--random-weights"]
    bare.run("profile", *model, "-b", 1, "-i", 2, "--threads", 1, "-o", "results.yml")
    assert len(bare.rows()) == 48
    flags = ["results.yml", "--stages", 2]
    assert bare.json("verify", *flags, "--microbatches", 2, "--oversubscribe")["outputs_match"]
    scheduler = bare.start_command([PROGRAM.with_name("sched-pipeline"), *flags])
    assert bare.finish(scheduler).stdout == bare.run("plan", *flags).stdout


def test_it_measures_a_llama_cpp_that_it_was_not_built_with(bare):
    model = bare.folder / "model.gguf"
    script = f"from gguf_models import *; write_model(Path({str(model)!r}), Shape(experts=4))"
    subprocess.run(
        [ROOT / ".toolchain/bin/python", "-c", script], cwd=ROOT / "benchmarks", check=True
    )
    bare.run("profile", "-M", model, "-p", 24, "-n", 8, "-i", 2, "-o", "results.yml")
    assert bare.rows()[2]["expert_bytes"] > 0
    assert bare.json("plan", "results.yml", "--stages", 1)["memory_from"] == "dry run"
    assert bare.json("verify", "results.yml", "--stages", 1, "--microbatches", 2)["outputs_match"]

    # The wheel's Python fetches the header, and llama.cpp the file.
    (bare.folder / "served").mkdir()
    model.rename(bare.folder / "served/model-F16.gguf")
    with hub.serving(bare.folder / "served", bare):
        file = bare.json("tune", hub.REPOSITORY, "-p", 24, "-n", 8, "-i", 2)["files"][0]
        assert answer_of_server(bare, file["command"])["tokens"]


@pytest.mark.hub
def test_the_readmes_first_commands_run_on_the_pretrained_model(bare):
    commands = re.search(r"\n\n```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    bare.env["PATH"] = str(PROGRAM.parent)
    printed = bare.finish(bare.start_command(["/bin/bash", "-exc", commands])).stdout
    results = read_yaml(bare.folder / "r.yml")
    assert (results["dtype"], results["layers"]) == ("torch.bfloat16", 32)
    assert "The layers match the original model." in printed


@pytest.mark.skipif(
    torch.cuda.is_available() or not torch.version.cuda, reason="needs CUDA, no GPU"
)
def test_a_pytorch_for_cuda_says_that_there_is_no_device(bare):
    assert "there is no device" in bare.error("profile", "-M", "layers", "-d", "cuda")


def test_another_version_of_pytorch_is_told_what_to_install(bare):
    (bare.folder / "torch").mkdir()
    (bare.folder / "torch/__init__.py").touch()
    (bare.folder / "torch/version.py").write_text(
        "__all__ = ['__version__']\n__version__ = '2.9.1+cpu'\n"
    )
    bare.env["PYTHONPATH"] = str(bare.folder)
    refusal = error_line(bare.profile(status=1))
    assert re.search(
        r"but 2\.9\.1\+cpu is installed; run `pip install 'torch==2\.\d+\.\*'`", refusal
    )


def test_a_fleet_runs_on_the_users_mpi(shardprof):
    mpirun = shutil.which("mpirun") or ROOT / ".toolchain/bin/mpirun"
    shardprof.env["PATH"] += f":{Path(mpirun).parent}"
    shardprof.env.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    shardprof.save_layers(torch.nn.Linear(4, 4), torch.nn.ReLU())
    shardprof.wrapper = [mpirun, "-n", 2]
    shardprof.run("fleet", "-M", "layers", "-s", 4, "-i", 2, "-o", "fleet")
    assert shardprof.json("verify", "--cluster", "fleet/cluster.yml", "--oversubscribe")[
        "outputs_match"
    ]


def test_a_models_code_may_use_torchscript(bare):
    (bare.folder / "mine.py").write_text(
        "import torch\ndef build(): return torch.jit.script(torch.nn.Linear(4, 4))\n"
    )
    bare.run("profile", "-m", "mine.py:build", "-s", 4, "-i", 1, "-o", "results.yml")
    assert bare.rows()[1]["weights_bytes"] == 20 * 4


def test_it_needs_no_glibc_after_2_28():
    files = [*(PREFIX / "bin").iterdir(), *(PREFIX / "lib").iterdir()]
    symbols = subprocess.check_output(["objdump", "-T", *files], text=True)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", symbols))) <= 28


def test_it_is_typed():
    assert any(file.name == "py.typed" for file in importlib.metadata.files("shardprof"))
