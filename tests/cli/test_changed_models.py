"""Every command that reads a model checks that it is the profiled one, wherever it is now."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.jit._serialization import load

from support import decoders
from support.product import error_line, read_yaml
from support.profiles import row, write_profile, write_yaml

QUICK = ["--threads", 1, "-i", 1, "--warmup-passes", 1]
GENERATE = ["-p", 4, "-n", 4, *QUICK]
VERIFY = ["verify", "r.yml", "--stages", 1, "--microbatches", 2]
# With these sizes the large weights stay in the checkpoint, and the layers hold copies of the rest.
LARGE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}


def change_one_weight(folder):
    """It leaves the file's size and time as they were, as some ways of copying do."""
    path = next(
        p for p in folder.glob("*.safetensors") if any("up_proj" in k for k in load_file(p))
    )
    stamp = path.stat()
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    next(tensor for key, tensor in tensors.items() if "up_proj" in key)[7, 7] += 1
    save_file(tensors, path, {"format": "pt"})
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    return path.name


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_checkpoint_that_is_saved_again_is_refused_by_all_that_read_it(shardprof, shard_size):
    folder = shardprof.folder / "model"
    decoders.build("llama", **LARGE).save_pretrained(folder, max_shard_size=shard_size)
    shardprof.run("profile", "-m", "./model", *GENERATE, "-o", "r.yml")
    before = (shardprof.folder / "r.yml").read_text()
    name = change_one_weight(folder)
    for command in (
        ["plan", "r.yml", "--stages", 1, "--emit", "stages"],
        ["profile", "-m", "./model", *GENERATE, "-o", "r.yml", "--force"],
        ["layers", "r.yml", "-o", "layers"],
        VERIFY,
    ):
        assert f"the weights in {name}" in shardprof.error(*command)
    assert (shardprof.folder / "r.yml").read_text() == before
    assert not list(shardprof.folder.glob("*/*.pt"))


def test_a_moved_checkpoint_is_named_and_the_cache_is_made_again(shardprof):
    model = decoders.save(shardprof.folder / "model", "llama", **LARGE)
    shardprof.run("profile", "-m", "./model", *GENERATE, "-o", "r.yml")
    (shardprof.folder / "model").rename(shardprof.folder / "moved")
    emit = ["plan", "r.yml", "--stages", 1, "--emit", "stages"]
    assert shardprof.error(*VERIFY).endswith("/model; give its new place with -M")
    assert shardprof.error(*emit).endswith("give its new place with --emit-from")
    verdict = shardprof.json(*VERIFY, "-M", "moved")
    decoders.assert_same_tokens(model, verdict)
    assert verdict["original_matches"]
    shardprof.run(*emit, "--emit-from", "moved")
    finished = shardprof.run("profile", "-m", "./moved", *GENERATE, "-o", "r.yml")
    assert "is already complete" in finished.stderr

    shutil.rmtree(shardprof.folder / "cache")
    shardprof.run("layers", "r.yml", "-o", "layers", "-L", 1)
    (weight,) = load(shardprof.folder / "layers/layer_001.pt").parameters()
    assert torch.equal(weight, model.model.embed_tokens.weight)
    assert "name a new or empty folder" in shardprof.error(
        "layers", "r.yml", "-o", "layers", status=2
    )


def test_verify_compares_with_the_users_own_code(shardprof):
    code = "from torch import nn\ndef build(): return nn.Sequential(nn.Linear(4, 4), nn.{}())\n"
    (shardprof.folder / "net.py").write_text(code.format("ReLU"))
    shardprof.run("profile", "-m", "net.py:build", "-s", 4, *QUICK, "-o", "r.yml")
    assert "The layers match the original model." in shardprof.run(*VERIFY).stdout
    assert shardprof.json(*VERIFY, "--no-original")["original_matches"] is None
    (shardprof.folder / "net.py").write_text(code.format("Sigmoid"))
    assert "this is not what was profiled" in shardprof.error(*VERIFY)


def test_verify_finds_a_trace_that_is_not_the_model(shardprof):
    (shardprof.folder / "net.py").write_text(
        "import sys, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) + int('--compare' in ' '.join(sys.argv))\n"
        "def build(): return Net(4, 4)\n"
    )
    shardprof.run("profile", "-m", "net.py:build", "-s", 4, *QUICK, "-o", "r.yml")
    finished = shardprof.run(*VERIFY, status=1)
    assert "do not match the original model: output 1 is off" in error_line(finished)


def test_a_plan_does_not_join_two_models(shardprof):
    def profile(name, weights_bytes=10**7, **settings):
        rows = [row(1), row(1, weights_bytes=weights_bytes)]
        write_profile(shardprof.folder / name, rows, settings=settings)
        return name

    first = profile("a.yml", model_hash="1", config_hash="a")
    wider = profile("wider.yml", 2 * 10**7)
    assert "bytes of weights in layer 2" in shardprof.error("plan", first, wider)
    other = profile("other.yml", model_hash="2", config_hash="b")
    assert "hash of config.json" in shardprof.error("plan", first, other)
    tuned = profile("tuned.yml", model_hash="2", config_hash="a")
    assert len(shardprof.json("plan", first, tuned)["stages"]) == 2

    write_yaml(shardprof.folder / wider, read_yaml(shardprof.folder / wider) | {"batch_size": 16})
    by_batch = ["plan", first, wider, "--stages", 2, "--max-latency", "9s"]
    assert "not of the same model" in shardprof.error(*by_batch)


def test_own_code_whose_weights_have_changed_is_refused_by_all_that_read_it(shardprof):
    (shardprof.folder / "own.py").write_text(
        "import torch\n"
        "def build():\n"
        "    model = torch.nn.Linear(4, 4)\n"
        "    model.load_state_dict(torch.load('weights.pt'))\n"
        "    return model\n"
    )
    torch.save(torch.nn.Linear(4, 4).state_dict(), shardprof.folder / "weights.pt")
    shardprof.run("profile", "-m", "own.py:build", "-s", 4, *QUICK, "-o", "r.yml")
    shardprof.run("layers", "r.yml", "-o", "before")
    torch.save(torch.nn.Linear(4, 4).state_dict(), shardprof.folder / "weights.pt")
    for command in (
        ["plan", "r.yml", "--stages", 1, "--emit", "stages"],
        ["layers", "r.yml", "-o", "after"],
        [*VERIFY, "--no-original"],
    ):
        assert "this is not what was profiled" in shardprof.error(*command)


def test_a_stand_ins_times_go_into_no_file_that_would_take_them_for_the_models(shardprof):
    write_profile(
        shardprof.results_path, [1, 1], settings={"stand_in": True, "quantisation": "awq"}
    )
    for command in (
        ["compare", "results.yml", "results.yml"],
        ["convert", "pipedream", "-i", "results.yml"],
        ["convert", "device-types", "box", "-i", "results.yml", "-dtm", 1, "-dtb", 1],
    ):
        assert "stand-in" in shardprof.error(*command)
    assert ",stand_in" in shardprof.run("show", "results.yml", "--format", "csv").stdout
