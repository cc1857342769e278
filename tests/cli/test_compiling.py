"""Layers under AOTInductor, and stages to deploy. Compiling is slow, so the tests share it."""

import json
import re
import runpy
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import shardprof as api
from support import decoders
from support.product import Product, error_line, read_yaml, wait_until
from support.profiles import write_yaml

CODE = """import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(512, 512), nn.Linear(512, 512)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(x)))

class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(512, 3), nn.Linear(512, 3)

    def forward(self, h, x):
        return torch.cond(x.sum() > 0, self.left, self.right, (h,))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(8, 512), Head()
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))

    def forward(self, x):
        return {"scores": self.head(self.blocks(self.stem(x)), x)}
"""
CHAIN = """import json, sys, torch
value = (torch.load("in.pt"),)
for stage in json.load(open("stages/stages.json"))["stages"]:
    path = "stages/" + stage["file"]
    load = torch._inductor.aoti_load_package if path.endswith("2") else torch.jit.load
    value = load(path)(*value) if isinstance(value, (tuple, list)) else load(path)(value)
torch.save(value, "out.pt")
assert not any("shardprof" in name for name in sys.modules)
"""
QUICK = ["--threads", 1, "-i", 3, "--warmup-passes", 1, "--no-trial"]
BRIEF = ["--oversubscribe", "--microbatches", 4]


def compilations(finished):
    return [line for line in finished.stderr.splitlines() if "compiling " in line]


def python(product, *arguments):
    command = [sys.executable, *map(str, arguments)]
    return product.finish(product.start_command(command)).stdout


def chained(product, x):
    torch.save(x, product.folder / "in.pt")
    python(product, "-I", "-c", CHAIN)
    return torch.load(product.folder / "out.pt")


def assert_interruption_loses_one_layer(product, arguments):
    process = product.start(*arguments)
    wait_until(lambda: any(product.folder.glob("cache/*/compiled-*/layers/*/data")))
    process.send_signal(signal.SIGINT)
    assert "compiling 1 of 3: layer 1 (stem)" in product.finish(process, 130).stderr
    assert compilations(product.run(*arguments)) == [
        "compiling 1 of 2: layer 2 (blocks.0) and 3 like it",
        "compiling 2 of 2: layer 6 (head)",
    ]


def assert_emitted_stages_are_the_model(product, model):
    product.run("plan", "results.yml", "--stages", 2, "--emit", "stages")
    for sign in (1, -1):
        x = sign * torch.rand(5, 8)
        torch.testing.assert_close(chained(product, x), model(x), rtol=0, atol=1e-4)
    verdict = product.json("verify", "results.yml", "--emitted", "stages", *BRIEF)
    assert verdict["outputs_match"]
    apart_s = verdict["layer_by_layer"]["measured"]["bottleneck_s"]
    gain = apart_s / verdict["measured"]["bottleneck_s"] - 1
    assert verdict["layer_by_layer"]["gain"] == pytest.approx(gain)


def assert_packages_are_layers(product):
    """The emitted stages are packages as anyone would compile them."""
    flags = ["-M", "stages", *QUICK, "-b", 1]
    product.run("profile", *flags, "-s", 8, "-o", "packages.yml")
    rows = read_yaml(product.folder / "packages.yml")["profile_data"]
    weights = sum(row["weights_bytes"] for row in product.rows().values())
    assert sum(row["weights_bytes"] for row in rows) == pytest.approx(weights, abs=100)
    assert sum(row["memory"] for row in rows) == pytest.approx(weights / 1e6, abs=2)
    wrong = product.run("profile", *flags, "-s", 9, "-o", "wrong.yml", status=1)
    assert "expected: 8, but got: 9" in wrong.stderr

    (product.folder / "foreign").mkdir()
    with (
        zipfile.ZipFile(product.folder / "stages/stage_1.pt2") as ours,
        zipfile.ZipFile(product.folder / "foreign/layer.pt2", "w") as theirs,
    ):
        for name in ours.namelist():
            content = ours.read(name)
            if name.endswith("_metadata.json"):
                content = json.dumps(json.loads(content) | {"AOTI_MACHINE": "riscv64"})
            theirs.writestr(name, content)
    error = product.error("profile", "-M", "foreign", "-s", 8, "-o", "foreign.yml")
    assert "layer 1" in error
    assert "compiled for riscv64" in error


def test_a_model_that_branches_goes_from_its_code_to_deployed_stages(shardprof):
    (shardprof.folder / "net.py").write_text(CODE)
    model = runpy.run_path(shardprof.folder / "net.py")["Net"]().requires_grad_(False)
    source = ["-m", "net.py:Net", "-s", 8]
    assert "--runtime aoti" in shardprof.error("profile", *source, "--runtime", "torchscript")

    profile = ["profile", *source, "--runtime", "aoti", "-b", 5, *QUICK, "-o", "results.yml"]
    assert_interruption_loses_one_layer(shardprof, profile)
    assert shardprof.results()["settings"]["runtime"] == "aoti"
    rows = list(shardprof.rows().values())
    assert [row["name"] for row in rows] == ["stem", *(f"blocks.{i}" for i in range(4)), "head"]
    for row in rows:
        assert row["memory"] == pytest.approx(row["weights_bytes"] / 1e6, abs=1)
    assert rows[1]["weights_bytes"] == 2 * 4 * 512 * 513

    # From a program of the user's own, into layers that need no compiler, Python or cache.
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (torch.ones(2, 8),), dynamic_shapes=shapes)
    torch.export.save(program, shardprof.folder / "net.pt2")
    assert "blocks" not in "".join(compilations(shardprof.run("split", "net.pt2", "-o", "layers")))
    listed = shardprof.run("split", "net.pt2", "--list").stdout
    assert re.search(r"head.left .* no cut: it runs inside a branch", listed)
    bare = Product(shardprof.folder)
    bare.env.update(SHARDPROF_PYTHON="absent", XDG_CACHE_HOME=str(shardprof.folder / "empty"))
    bare.run("profile", "-M", "layers", "-b", 1, *QUICK, "--distinct", "-o", "bare.yml")
    assert any("same_as" in row for row in read_yaml(bare.folder / "bare.yml")["profile_data"])
    assert bare.json("verify", "bare.yml", "--stages", 3, *BRIEF)["outputs_match"]
    error = bare.error("profile", "-M", "layers", "-s", 9, "-o", "wrong.yml")
    assert "compiled for float32[n0, 8] but is given float32[8, 9]" in error

    assert_emitted_stages_are_the_model(shardprof, model)
    assert_packages_are_layers(shardprof)


def test_generation_gives_the_tokens_of_transformers_past_the_window(shardprof):
    model = decoders.save(
        shardprof.folder / "model", "mixtral", num_hidden_layers=2, vocab_size=512
    )
    lengths = ["-p", decoders.WINDOW + 3, "-n", 12]
    shardprof.run("profile", "-m", "model", "--runtime", "aoti", *lengths, *QUICK, "-o", "r.yml")
    layers = Path(read_yaml(shardprof.folder / "r.yml")["settings"]["model_path"])
    assert read_yaml(layers / "manifest.yml")["layers"][0]["referenced_bytes"] > 0
    for more in (["--users", 3], ["-p", 1]):
        verdict = shardprof.json("verify", "r.yml", "--partition", "1,2,3,4", *BRIEF, *more)
        decoders.assert_same_tokens(model, verdict)
    shardprof.run("plan", "r.yml", "--stages", 1, "--emit", "stages")
    assert_runner_generates(shardprof, model, "r.yml")


def assert_runner_generates(product, model, results):
    plan = json.loads((product.folder / "stages/stages.json").read_text())
    for ids in json.loads(python(product, "-I", "stages/run.py", 2)):
        prompt, answer = ids[: plan["prompt"]], ids[plan["prompt"] :]
        assert answer == decoders.generate(model, prompt, plan["gen"])[0]
    decoders.assert_same_tokens(
        model, product.json("verify", results, "--emitted", "stages", *BRIEF)
    )


def test_a_host_with_another_cpu_compiles_its_own_code(ranks):
    product = ranks.product
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", product.env["XDG_CACHE_HOME"])
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        options = {"threads": 1, "iterations": 1, "at": "1"}
        results = api.profile(model, (torch.ones(3, 4),), runtime="aoti", **options)
    shutil.copytree(read_yaml(results.path)["settings"]["model_path"], product.folder / "layers")

    ranks.names = "abc"
    ranks.env = {
        "b": ["SHARDPROF_PYTHON=absent"],
        "c": ["ATEN_CPU_CAPABILITY=default", "CXX=absent"],
    }
    error = ranks.fleet(status=1).stderr
    assert "compiling layer 1 (0) needs a C++ compiler" in error
    ranks.env["c"].pop()
    assert len(compilations(ranks.fleet())) == 1
    targets = [
        {path.name for path in ranks.home(name).glob("cache/*/compiled-*")} for name in "abc"
    ]
    assert targets[0] == targets[1] != targets[2]
    assert ranks.verify("--partition", "1,1,2,2")["outputs_match"]


class Pair(nn.Module):
    def forward(self, x):
        return x.relu(), x


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, a, b, scale: float = 0.5):
        return self.linear(a) + scale * b


def test_torchscript_stages_run_without_shardprof(shardprof):
    layers = [Pair(), Sum(), Pair(), Sum(), Pair(), Sum()]
    shardprof.save_layers(*layers)
    shardprof.profile("-s", 8, "--threads", 1)
    shardprof.run("plan", "results.yml", "--stages", 6, "--emit", "stages")
    runner = shardprof.folder / "stages/run.py"
    runner.write_text(runner.read_text() + "# mine\n")
    shardprof.run("plan", "results.yml", "--stages", 2, "--emit", "stages", "--emit-from", "layers")
    assert runner.read_text().endswith("# mine\n")
    plan = json.loads((shardprof.folder / "stages/stages.json").read_text())
    assert [stage["host"] for stage in plan["stages"]] == [
        stage["host"] for stage in shardprof.json("plan", "results.yml", "--stages", 2)["stages"]
    ]
    files = {path.name for path in (shardprof.folder / "stages").iterdir()}
    assert files == {"stage_1.pt", "stage_2.pt", "stages.json", "run.py"}
    x = expected = torch.randn(3, 8)
    for pair, total in zip(layers[::2], layers[1::2], strict=True):
        expected = total(*pair(expected))
    torch.testing.assert_close(chained(shardprof, x), expected)
    assert python(shardprof, "-I", "stages/run.py").startswith("tensor(")
    table = shardprof.run("verify", "results.yml", "--emitted", "stages", *BRIEF).stdout
    assert "the emitted stages gain" in table

    assert "no plan has written" in shardprof.error(
        "plan", "results.yml", "--emit", "layers", status=2
    )
    shardprof.save_layers(Pair(), Sum(), Pair(), Sum(), Pair(), Sum())
    shardprof.profile("-s", 8, "--threads", 1, "-o", "other.yml")
    error = shardprof.error("verify", "other.yml", "--emitted", "stages", *BRIEF)
    assert "not of the model that was profiled" in error


def test_torchscript_stages_generate(shardprof):
    model = decoders.export(shardprof.folder / "layers", "gemma3_text")
    shardprof.profile("-p", decoders.WINDOW + 3, "-n", 6, *QUICK)
    shardprof.run("plan", "results.yml", "--stages", 2, "--users", 4, "--emit", "stages")
    assert_runner_generates(shardprof, model, "results.yml")


def test_compare_says_where_compiling_pays(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    shardprof.profile("-s", 8)
    results = shardprof.results()
    for name, times in (("torchscript", (0.25, 0.75)), ("aoti", (0.25, 0.25))):
        results["settings"]["runtime"] = name
        for row, time in zip(results["profile_data"], times, strict=True):
            row["time"] = time
            del row["timing"]["samples"][:]
        write_yaml(shardprof.folder / f"{name}.yml", results)
    table = shardprof.run("compare", "torchscript.yml", "aoti.yml").stdout
    assert "take 50% of their time in A. Layer 2 saves the most, 500 ms." in table


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("profile -M layers --runtime aoti", "holds layers for torchscript"),
        ("profile -M layers/layer1.pt -s 4 --runtime aoti", "is TorchScript"),
        ("profile -m torch.nn:ReLU -s 4 --runtime aoti --backward", "is for TorchScript"),
        ("export torch.nn:ReLU -s 4 --runtime aoti -o model.pt", "goes in a .pt2 file"),
    ],
)
def test_wrong_usage(shardprof, arguments, words):
    shardprof.save_layers(nn.ReLU())
    assert words in error_line(shardprof.run(*arguments.split(), status=2))
