"""Real consumers take the plans that are made for them."""

import json
import os
import subprocess
import sys

import pytest
import timm
import torch
import transformers
from accelerate.utils import check_device_map
from torch import nn

from support.product import HANG_S, ROOT, warning
from support.profiles import write_yaml

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

SIZES = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
QUICK = ["-i", 1, "--no-warmup", "-b", 2, "--granularity", "sublayer"]


def vit():
    config = transformers.ViTConfig(**SIZES, intermediate_size=32, image_size=8, patch_size=4)
    return transformers.ViTForImageClassification(config)


def gpt2():
    config = transformers.GPT2Config(**SIZES, vocab_size=40, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def plan_with_cut_near(shardprof, name, form):
    """Makes up times for which the best cut is before the layer of that name."""
    results = shardprof.results()
    rows = results["profile_data"]
    before = [row["name"] for row in rows].index(name)
    for i, row in enumerate(rows):
        row["time"] = 1 / before if i < before else 1 / (len(rows) - before)
    write_yaml(shardprof.results_path, results)
    return shardprof.run("plan", "results.yml", "--stages", 2, "--format", form)


def device_of(device_map, name):
    (device,) = [at for key, at in device_map.items() if f"{name}.".startswith(f"{key}.")]
    return device


def check_with_accelerate(model, device_map):
    check_device_map(model, device_map)
    return {name: device_of(device_map, name) for name in model.state_dict()}


@pytest.mark.parametrize(
    ("make", "blocks", "second_half"),
    [(vit, "vit.layers", "layernorm_after"), (gpt2, "transformer.h", "ln_2")],
)
def test_pipelining_and_accelerate_cut_where_the_plan_does(shardprof, make, blocks, second_half):
    model = make()
    model.save_pretrained(shardprof.folder / "model")
    length = ["--seq-len", 6] if make is gpt2 else []
    shardprof.run("profile", "-m", "./model", "-o", "results.yml", *QUICK, *length)

    inside = f"{blocks}.2.{second_half}"
    spec = plan_with_cut_near(shardprof, inside, "split-spec").stdout
    assert f'"{inside}": SplitPoint.BEGINNING' in spec
    (shardprof.folder / "spec.py").write_text(spec)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *loopback, ROOT / "tests/support/pipelining_rank.py", "model", "spec.py"],
        cwd=shardprof.folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        timeout=HANG_S,
        check=True,
    )
    first, second = (json.loads((shardprof.folder / f"rank{i}.json").read_text()) for i in (0, 1))
    assert f"{inside}.weight" in second
    assert any(name.startswith(f"{blocks}.2.att") for name in first)

    finished = plan_with_cut_near(shardprof, inside, "device-map")
    device_map = json.loads(finished.stdout)
    assert set(check_with_accelerate(model, device_map).values()) == {0, 1}
    assert [device_map[f"{blocks}.{i}"] for i in (0, 1, 3)] == [0, 0, 1]
    assert f"{blocks}.2" in device_map
    assert bool(warning(finished, "tied weight")) == (make is gpt2)
    assert plan_with_cut_near(shardprof, f"{blocks}.1", "vllm").stdout.endswith("=1,3\n")


class WithSpareParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(4, 4)
        self.net = timm.models.VisionTransformer(8, 4, embed_dim=8, depth=3, num_heads=2)
        self.scale = nn.Parameter(torch.ones(1))
        self.register_buffer("never_read", torch.ones(1))

    def forward(self, x):
        return self.net(x) * self.scale


@pytest.mark.filterwarnings("ignore:The following device_map keys do not match any submodules")
def test_a_device_map_covers_unused_and_loose_parameters(shardprof):
    model = WithSpareParts().eval()
    torch.jit.trace(model, torch.randn(2, 3, 8, 8)).save(shardprof.folder / "model.pt")
    shardprof.profile("-M", "model.pt", "-s", "3,8,8", *QUICK)
    device_map = json.loads(plan_with_cut_near(shardprof, "net.blocks.1", "device-map").stdout)
    devices = check_with_accelerate(model, device_map)
    assert [devices[name] for name in ("net.cls_token", "net.pos_embed", "scale")] == [0, 0, 1]
    assert [device_map[f"net.blocks.{i}"] for i in range(3)] == [0, 1, 1]


def test_a_module_that_runs_twice_is_no_split_point(shardprof):
    again = nn.Linear(4, 4)
    model = nn.Sequential(nn.Linear(4, 4), again, again, nn.Linear(4, 4)).eval()
    torch.jit.trace(model, torch.randn(2, 4)).save(shardprof.folder / "model.pt")
    shardprof.profile("-M", "model.pt", "-s", 4, *QUICK)
    spec = shardprof.run("plan", "results.yml", "--stages", 4, "--format", "split-spec").stdout
    assert [line.split('"')[1] for line in spec.splitlines() if '"' in line] == ["3"]


def test_results_without_a_structure_get_it_from_another_run(shardprof):
    torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))).save(
        shardprof.folder / "m.pt"
    )
    shardprof.profile("-M", "m.pt", "-s", 4, *QUICK)
    results = shardprof.results()
    write_yaml(shardprof.results_path, {**results, "structure": None})
    shardprof.profile("-M", "m.pt", "-s", 4, *QUICK)
    assert shardprof.results() == results


@pytest.mark.filterwarnings("error:The following device_map keys")
def test_an_encoder_and_decoder_with_a_shared_table(shardprof):
    config = transformers.T5Config(
        vocab_size=40,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained(shardprof.folder / "model")
    shardprof.run("profile", "-m", "./model", "-o", "results.yml", *QUICK, "--seq-len", 6)
    finished = plan_with_cut_near(shardprof, "decoder.block.1", "device-map")
    check_with_accelerate(model, json.loads(finished.stdout))
    assert "shared.weight" in warning(finished, "tied weight")
    assert not warning(finished, "constant")
    finished = plan_with_cut_near(shardprof, "decoder.block.1", "vllm")
    assert "decoder.block, encoder.block" in warning(finished, "one list")
