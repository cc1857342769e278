"""What `plan` prints for other programs. tests/api runs the plans in them."""

import json

import pytest
import timm
import torch
import transformers
from accelerate.utils import check_device_map
from torch import nn

from support.product import PROGRAM, read_yaml, warning
from support.profiles import MB, row, write_profile, write_yaml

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
    before = [one["name"] for one in rows].index(name)
    for i, one in enumerate(rows):
        one["time"] = 1 / before if i < before else 1 / (len(rows) - before)
    results["settings"]["device"] = "cuda:0"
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
def test_each_format_cuts_as_near_the_best_place_as_it_can(shardprof, make, blocks, second_half):
    model = make()
    model.save_pretrained(shardprof.folder / "model")
    length = ["--seq-len", 6] if make is gpt2 else []
    shardprof.run("profile", "-m", "./model", "-o", "results.yml", *QUICK, *length)

    inside = f"{blocks}.2.{second_half}"
    spec = plan_with_cut_near(shardprof, inside, "split-spec").stdout
    assert f'"{inside}": SplitPoint.BEGINNING' in spec

    finished = plan_with_cut_near(shardprof, inside, "device-map")
    device_map = json.loads(finished.stdout)
    assert set(check_with_accelerate(model, device_map).values()) == {0, 1}
    assert [device_map[f"{blocks}.{i}"] for i in (0, 1, 3)] == [0, 0, 1]
    assert f"{blocks}.2" in device_map
    assert make is not gpt2 or device_map["lm_head"] == device_map["transformer.wte"]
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
    assert results["structure"]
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
    devices = check_with_accelerate(model, json.loads(finished.stdout))
    tied = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
    assert {devices[f"{name}.weight"] for name in tied} == {0}
    assert set(devices.values()) == {0, 1}
    assert not warning(finished, "tied")
    refusal = shardprof.error("plan", "results.yml", "--stages", 2, "--format", "vllm")
    assert "one list of blocks, but the profile has decoder.block, encoder.block" in refusal


def write_hosts(shardprof, device, blocks=4):
    """Of two hosts, the second of which must come first."""
    layers = [{"module": f"h.{i}", "blocks": 1, "holds": [f"h.{i}"]} for i in range(blocks)]
    for name, times in (("a", [9, 9, 9, 1]), ("b", [1, 1, 1, 9])):
        path = shardprof.folder / f"{name}.yml"
        runtime = {"resident_bytes": 100 * MB, "device_bytes": 100 * MB}
        write_profile(path, times, structure=layers, settings={"device": device}, runtime=runtime)


@pytest.mark.parametrize(
    ("form", "advice"),
    [
        ("pt", "-r 1,0 -D 1"),
        ("balance", "devices=[1, 0]"),
        ("vllm", "CUDA_VISIBLE_DEVICES=1,0"),
        ("split-spec", "stage_ranks"),
    ],
)
def test_a_format_without_hosts_says_their_order(shardprof, form, advice):
    write_hosts(shardprof, "cuda:0")
    assert advice in warning(shardprof.run("plan", "a.yml", "b.yml", "--format", form), "on b, a,")
    assert not shardprof.run("plan", "b.yml", "a.yml", "--format", form).stderr


def test_a_device_map_names_the_devices_that_were_profiled(shardprof):
    def devices(*hosts):
        finished = shardprof.run("plan", *hosts, "--format", "device-map")
        return list(json.loads(finished.stdout).values()), finished

    write_hosts(shardprof, "cuda:0")
    assert devices("a.yml", "b.yml")[0] == [1, 1, 1, 0]
    (shardprof.folder / "b.yml").rename(shardprof.folder / "gpu.yml")
    write_hosts(shardprof, "cpu")
    mapped, finished = devices("a.yml", "b.yml")
    assert mapped == ["cpu"] * 4
    assert warning(finished, "one process")
    assert warning(devices("a.yml")[1], "profile with -d cuda")
    slow = read_yaml(shardprof.folder / "a.yml")
    for layer in slow["profile_data"]:
        layer["time"] = 1000
    write_yaml(shardprof.folder / "slow.yml", slow)
    assert warning(devices("slow.yml", "b.yml")[1], "profile with -d cuda")
    mapped, finished = devices("a.yml", "gpu.yml")
    assert mapped == [0, 0, 0, "cpu"]
    assert warning(finished, 'main_device="cpu"')


def test_a_tied_head_counts_on_the_device_of_its_table(shardprof):
    tied = {"shared_weights": {"table": 9 * MB}}
    names = ("table", "h.0", "h.1", "h.2", "head")
    write_profile(
        shardprof.results_path,
        [row(0.1, **tied), 1, 1, 1, row(2, **tied)],
        structure=[{"module": name, "holds": [name], "blocks": 0} for name in names],
        settings={"device": "cuda:0"},
    )
    plan = shardprof.json("plan", "results.yml", "--stages", 2, "--cuts-for", "device-map")
    assert plan["device_map"] == {"table": 0, "head": 0, "h.0": 1, "h.1": 1, "h.2": 1}
    assert [stage["compute_s"] for stage in plan["stages"]] == pytest.approx([2.1, 3])


def test_a_balance_says_where_a_sequential_would_fail(shardprof):
    write_profile(shardprof.results_path, [1, row(1, shape_in=[[125, 125]] * 2)])
    finished = shardprof.run("plan", "results.yml", "--stages", 2, "--format", "balance")
    assert warning(finished, "layer 2 takes several values")


def test_a_consumer_is_allowed_pythons_memory_or_the_one_given(shardprof):
    write_profile(shardprof.results_path, [1], runtime={"resident_bytes": MB})

    def memory(*flags):
        plan = shardprof.json("plan", "results.yml", "--memory", "9GB", *flags)
        return plan["stages"][0]["memory_bytes"] - 14 * MB

    assert memory("--stages", 1) == MB
    assert memory("--stages", 1, "--cuts-for", "balance") > 50 * MB  # LibTorch alone is larger
    assert memory("--stages", 1, "--cuts-for", "balance", "--runtime-memory", "30MB") == 30 * MB
    write_yaml(shardprof.folder / "c.yml", {"types": {"a": {"hosts": 1, "runtime_memory": "2GB"}}})
    assert memory("--cluster", "c.yml", "--runtime-memory", "30MB") == 2000 * MB

    shardprof.env["SHARDPROF_PYTHON"] = "/bin/false"
    flags = ["--stages", 1, "--memory", "9GB", "--format", "balance"]
    assert "--runtime-memory" in shardprof.error("plan", "results.yml", *flags)


def test_pipeedges_runtime_finds_its_scheduler(shardprof):
    write_profile(shardprof.results_path, [1, 1])
    command = [PROGRAM.with_name("sched-pipeline"), "results.yml", "--stages", 2, "--format", "pt"]
    assert shardprof.finish(shardprof.start_command(command)).stdout == "1,1,2,2\n"
