"""Profiling on an accelerator: a mock one everywhere, and a real GPU under `make test-gpu`."""

import inspect
import statistics

import pytest
import torch
from torch import nn
from torch.jit._trace import trace

from support import decoders
from support.product import MOCK_LIBRARY, ROOT, error_line, warning
from support.profiles import MB, write_yaml
from support.ranks import LOOPBACK, Ranks

MOCK_COPY_S = 0.002
MOCK_OPERATOR_S = 0.005
MOCK_CONTEXT_BYTES = 10_000_000
MOCK_WORKSPACE_BYTES = 8_000_000
MOCK_KERNEL_BYTES = 5_000_000


@pytest.fixture
def mock(shardprof):
    (shardprof.folder / "mock").mkdir()
    shardprof.env.update(MOCK_FOLDER=str(shardprof.folder / "mock"), MOCK_BYTES=str(10**9))
    shardprof.profile_flags = ["--load-library", MOCK_LIBRARY, "-d", "mock"]
    return shardprof


@pytest.fixture
def driven(mock):
    """The mock with a driver, and with NVML."""
    (mock.folder / "libnvidia-ml.so.1").symlink_to(ROOT / "build/tests/libmock_nvml.so")
    mock.env.update(MOCK_DRIVER="1", LD_LIBRARY_PATH=str(mock.folder))
    return mock


@pytest.fixture
def cuda(shardprof):
    shardprof.profile_flags = ["-d", "cuda"]
    return shardprof


@pytest.fixture(params=["mock", pytest.param("cuda", marks=pytest.mark.gpu)])
def accelerated(request):
    return request.getfixturevalue(request.param)


class MakesATensor(nn.Module):
    def forward(self, x):
        return x + torch.ones(x.shape[1], device=torch.device("cpu"))


class Attends(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)


class UsesTheNextDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.other = "mock:1"

    def forward(self, x):
        there = x.to(torch.device(self.other))
        for _ in range(10):
            there.add_(1)
        return x, there


class ComputesOnTheCpu(nn.Module):
    """Makes a large tensor on the CPU, and brings back a little of it."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 1000, bias=False)

    def forward(self, x):
        large = self.first(x).cpu().repeat(1, 100)
        little = large[:, :4] + torch.ones(4) * 2
        scaled = torch.ones(4, device=x.device) * large.max()  # a scalar may come from the CPU
        return little.to(x.device) + x + scaled


class LeavesTheDevice(nn.Module):
    def forward(self, x):
        return x.cpu()


class Recurs(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(512, 512, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class WaitsForItsDevice(nn.Module):
    def forward(self, x):
        return x + float(x.sum())


class Pointwise(nn.Module):
    def forward(self, x):
        return ((x * 2 + 1).sin() * x).tanh()


def test_training_keeps_its_state_on_the_device_and_gives_the_unsplit_gradients(accelerated):
    accelerated.save_layers(nn.Linear(64, 256, bias=False), nn.Tanh(), nn.Linear(256, 8))
    accelerated.profile("-s", 64, "--train", "-i", 1, "--warmup-passes", 1)
    first, second, _ = accelerated.rows().values()
    assert first["optimizer_bytes"] == 2 * first["gradient_bytes"] == 2 * 64 * 256 * 4
    assert second["saved_bytes"] == 8 * 256 * 4
    assert first["compute_time"] > first["forward_time"] > 0

    flags = ["--partition", "1,1,2,3", "--microbatches", 2, "--steps", 1, "--oversubscribe"]
    verdict = accelerated.json("verify", "results.yml", *flags)
    assert verdict["gradients_match"]
    assert verdict["gradient_norm"] > 0
    assert verdict["predicted"]["stages"][0]["peak_device_bytes"] > 4 * 64 * 256 * 4


def test_a_row_has_compute_each_copy_and_the_allocators_counts(accelerated):
    accelerated.save_layers(nn.Linear(1024, 2048, bias=False), nn.ReLU())
    finished = accelerated.profile("-s", 1024, "-b", 64, "-i", 5, "--mode", "individual,range")

    first, second = accelerated.rows().values()
    timing = first["timing"]
    parts = [timing[f"{part}_samples"] for part in ("copy_in", "compute", "copy_out")]
    assert timing["samples"] == pytest.approx([sum(times) for times in zip(*parts, strict=True)])
    medians = [first[f"{part}_time"] for part in ("copy_in", "compute", "copy_out")]
    assert medians == [statistics.median(samples) for samples in parts]
    assert first["device_weights_bytes"] == first["weights_bytes"] == 1024 * 2048 * 4
    assert first["memory"] == pytest.approx(8.39, abs=0.1)
    assert (second["device_weights_bytes"], second["peak_bytes"]) == (0, 64 * 2048 * 4)
    assert second["device_peak_bytes"] == second["bytes_in"] + second["peak_bytes"]
    assert second["device_reserved_bytes"] >= second["device_peak_bytes"]

    if "device_time" not in first:
        summed = first["compute_time"] + second["compute_time"]
        assert f"{summed / accelerated.ranges()[1, 2]['compute_time'] - 1:+.1%}" in finished.stdout
    results = accelerated.results()
    assert results["system"]["accelerator"]
    assert results["settings"]["device"].endswith(":0")
    assert results["runtime"]["device_bytes"] >= MOCK_CONTEXT_BYTES


@pytest.mark.parametrize("spawn", ["fork", "exec"])
def test_a_device_baked_into_the_code_is_replaced(accelerated, spawn):
    accelerated.save_layers(MakesATensor(), MakesATensor())
    accelerated.profile("-s", 4, "-i", 1, "--spawn", spawn)
    assert list(accelerated.rows()) == [1, 2]


def test_a_small_device_budget_makes_groups_of_one(accelerated):
    accelerated.save_layers(nn.ReLU(), nn.ReLU())
    finished = accelerated.profile("-s", 4, "-i", 1, "--device-memory-budget", "5MB")
    assert [row["group"]["number"] for row in accelerated.rows().values()] == [1, 2]
    assert "on the device, more than the memory budget" in finished.stderr


def test_a_device_that_is_not_there_fails_before_any_work(accelerated):
    kind = accelerated.profile_flags[-1]
    refused = accelerated.profile("-s", 4, "-d", f"{kind}:99", status=1)  # there is no model either
    assert f"cannot use {kind}:99: LibTorch finds" in error_line(refused)
    assert not accelerated.results_path.exists()


def test_an_accelerator_that_is_not_used_is_not_recorded(accelerated):
    accelerated.save_layers(nn.ReLU())
    accelerated.profile("-s", 4, "-d", "cpu", "-i", 1)
    assert "accelerator" not in accelerated.results()["system"]
    assert "compute_time" not in accelerated.rows()[1]


def test_queued_work_is_waited_for_on_every_device_in_use(mock):
    mock.save_layers(UsesTheNextDevice())
    mock.profile("-s", 4, "-i", 3, "--no-warmup")

    timing = mock.rows()[1]["timing"]
    assert min(timing["compute_samples"]) >= 10 * MOCK_OPERATOR_S
    assert min(timing["copy_in_samples"]) >= MOCK_COPY_S
    assert min(timing["copy_out_samples"]) >= 2 * MOCK_COPY_S


def test_each_live_worker_is_budgeted_a_context(mock):
    mock.save_layers(*[nn.ReLU()] * 5)
    mock.env["MOCK_BYTES"] = str(8 * MOCK_CONTEXT_BYTES)  # half of the 7 that are free holds 3
    mock.profile("-s", 4, "-i", 1)

    assert mock.results()["runtime"]["device_bytes"] == MOCK_CONTEXT_BYTES
    assert [row["group"]["number"] for row in mock.rows().values()] == [1, 1, 1, 2, 2]


def test_a_device_that_allows_one_process_is_profiled(mock):
    mock.save_layers(*[nn.ReLU()] * 3)
    mock.env["MOCK_EXCLUSIVE"] = "1"
    mock.profile("-s", 4, "-i", 1)
    assert [row["group"]["number"] for row in mock.rows().values()] == [1, 2, 3]


def test_a_layer_that_fits_only_alone_is_measured_alone(mock):
    mock.save_layers(nn.ReLU(), nn.ConstantPad1d((0, 2_000_000), 0.0))
    mock.env["MOCK_BYTES"] = str(8 * MOCK_CONTEXT_BYTES)
    mock.profile("-s", 4, "-b", 8, "-i", 1)
    assert mock.rows()[2]["peak_bytes"] == 8 * 2_000_004 * 4

    assert "out of memory" in error_line(mock.profile("-s", 4, "-b", 9, "-o", "9.yml", status=1))


def test_device_time_comes_from_events_unless_a_layer_waits(driven):
    driven.save_layers(nn.Sequential(nn.ReLU(), nn.ReLU(), nn.ReLU()), WaitsForItsDevice())
    driven.profile("-s", 4, "-i", 5)
    queued, waiting = driven.rows().values()
    assert queued["device_time"] == pytest.approx(3 * MOCK_OPERATOR_S)
    assert len(queued["timing"]["launch_samples"]) == len(queued["timing"]["device_samples"]) > 0
    assert "device_time" not in waiting


@pytest.mark.parametrize("counter", ["driver", "allocator"])
def test_a_stages_memory_has_each_workspace_once_and_is_measured(driven, counter):
    if counter == "allocator":
        (driven.folder / "libnvidia-ml.so.1").unlink()
    product = nn.Linear(1000, 1000, bias=False)
    driven.save_layers(product, nn.Tanh(), product, nn.Tanh())
    driven.profile("-s", 1000, "-b", 250, "-i", 2)
    assert driven.results()["runtime"]["device_bytes"] == MOCK_CONTEXT_BYTES + MOCK_WORKSPACE_BYTES
    first, second = list(driven.rows().values())[:2]
    assert first["device_peak_bytes"] == 4 * MB + 2 * MB
    assert (first["device_library_bytes"], second["device_library_bytes"]) == (0, MOCK_KERNEL_BYTES)

    report = driven.json("verify", "results.yml", "--stages", 1, "--microbatches", 2)
    predicted, measured = (report[side]["stages"][0] for side in ("predicted", "measured"))
    # The stage's input, and that and the output of one layer.
    expected = MOCK_CONTEXT_BYTES + MOCK_WORKSPACE_BYTES + MOCK_KERNEL_BYTES + 8 * MB + 3 * MB
    assert predicted["peak_device_bytes"] == expected
    assert measured["device_bytes_from"] == counter
    unseen = 0 if counter == "driver" else MOCK_KERNEL_BYTES
    assert measured["peak_device_bytes"] == pytest.approx(expected - unseen, rel=0.01)


def test_workers_that_are_one_process_to_the_driver_are_told_apart(driven):
    driven.env["MOCK_SANDBOX"] = "1"
    driven.save_layers(nn.ReLU(), nn.Tanh(), nn.ReLU())
    driven.profile("-s", 4, "-i", 1)
    assert [row["device_library_bytes"] for row in driven.rows().values()] == [
        0,
        MOCK_KERNEL_BYTES,
        0,
    ]

    flags = ["--devices", "mock:0,mock:0", "--oversubscribe", "--microbatches", 2]
    report = driven.json("verify", "results.yml", "--partition", "1,2,3,3", *flags)
    context = pytest.approx(MOCK_CONTEXT_BYTES + MOCK_WORKSPACE_BYTES, rel=0.01)
    for stage in report["measured"]["stages"]:
        assert (stage["device_bytes_from"], stage["peak_device_bytes"]) == ("allocator", context)


def test_memory_is_measured_in_a_sandbox_whose_proc_has_less(shardprof):
    shardprof.env["LD_PRELOAD"] = str(ROOT / "build/tests/libmock_sandbox.so")
    shardprof.save_layers(nn.Linear(1024, 2048, bias=False), nn.ConstantPad1d((0, 2_000_000), 0.0))
    shardprof.profile("-s", 1024, "-b", 8, "-i", 2)
    weighty, padding = shardprof.rows().values()
    assert weighty["memory"] == pytest.approx(8.39, abs=0.1)
    assert padding["peak_rss_bytes"] > padding["peak_bytes"] > 64 * MB


def test_operators_without_kernels_are_not_passed_off_as_free(driven):
    driven.save_layers(nn.ReLU())
    finished = driven.profile("-s", 4, "-i", 1, "--ops", 3, status=1)
    assert "layer 1 failed: CUPTI recorded no kernel" in finished.stderr
    assert "ops" not in driven.rows()[1]


def test_a_cut_where_a_model_is_on_the_cpu_is_warned_of(accelerated):
    accelerated.save_layers(nn.ReLU(), LeavesTheDevice(), LeavesTheDevice())
    assert warning(accelerated.profile("-s", 4, "-i", 1), "layer 2 leaves a tensor on the CPU")
    last = accelerated.profile("-s", 4, "-i", 1, "-l", 3, "-o", "last.yml")
    assert not warning(last, "leaves a tensor")


def test_a_fleet_tells_gpus_apart_by_their_uuids(driven):
    driven.save_layers(nn.ReLU(), nn.ReLU())
    driven.profile("-s", 4, "-i", 1)
    ranks = Ranks(driven)

    def shared(devices, second_rank):
        ranks.env = {"b": [f"MOCK_FIRST_UUID={second_rank}"]}
        flags = ["--partition", "1,1,2,2", "--microbatches", 2, "--oversubscribe"]
        started = ranks.start("verify", "results.yml", *flags, "--devices", devices)
        return bool(warning(driven.finish(started), "two stages are on"))

    assert not shared("mock:0,mock:0", second_rank=1)
    assert shared("mock:1,mock:0", second_rank=1)


@pytest.mark.gpu
def test_compute_time_is_the_kernels_and_not_their_launch(cuda):
    cuda.save_layers(nn.Linear(8192, 8192))
    cuda.profile("-s", 8192, "-b", 8192, "-i", 3)
    # No GPU does 1,000 TFLOP/s in float32.
    assert cuda.rows()[1]["compute_time"] > 2 * 8192**3 / 1e15


@pytest.mark.gpu
def test_launch_and_device_time_are_apart_unless_a_layer_waits(cuda):
    cuda.save_layers(nn.Linear(8192, 8192), WaitsForItsDevice())
    cuda.profile("-s", 8192, "-b", 8192, "-i", 3)
    product, waiting = cuda.rows().values()
    assert product["device_time"] > 2 * 8192**3 / 1e15
    assert len(product["timing"]["launch_samples"]) == len(product["timing"]["device_samples"]) > 0
    assert "device_time" not in waiting


@pytest.mark.gpu
def test_operators_are_not_fused(cuda):
    cuda.save_layers(Pointwise())
    cuda.profile("-s", 4096, "-b", 256, "--ops", 10)
    row = cuda.rows()[1]
    assert row["peak_bytes"] >= 2 * row["bytes_out"]  # a fused kernel would write only its output


@pytest.mark.gpu
def test_recurrent_weights_are_not_copied_on_every_pass(cuda):
    cuda.save_layers(trace(Recurs().eval(), torch.randn(2, 3, 512)))
    finished = cuda.profile("-s", "3,512", "-b", 2, "-i", 2)
    row = cuda.rows()[1]
    assert "contiguous chunk" not in finished.stderr
    assert row["device_weights_bytes"] == pytest.approx(row["weights_bytes"], rel=0.06)


def test_what_a_model_moves_to_the_cpu_goes_there(accelerated):
    source = f"import torch\nfrom torch import nn\n{inspect.getsource(ComputesOnTheCpu)}"
    (accelerated.folder / "mine.py").write_text(source)
    flags = ["-m", "mine.py:ComputesOnTheCpu", "-s", 4, "-i", 1, "--mode", "range"]
    accelerated.run("profile", *flags, "-o", "results.yml", *accelerated.profile_flags)
    (whole,) = accelerated.ranges().values()
    assert whole["peak_bytes"] < 8 * 100_000 * 4 / 10


def test_the_results_of_two_equal_devices_merge(mock):
    mock.save_layers(nn.ReLU(), nn.ReLU())
    mock.profile("-s", 4, "-i", 1, "-L", 1, "-o", "a.yml")
    mock.profile("-s", 4, "-i", 1, "-l", 2, "-o", "b.yml", "-d", "mock:1")
    mock.profile("-s", 4, "-i", 1, "-l", 2, "-o", "c.yml", "-d", "cpu")
    mock.run("merge", "a.yml", "b.yml", "-o", "results.yml")
    assert list(mock.rows()) == [1, 2]
    assert "device: mock:0 in a.yml, cpu in c.yml" in mock.error(
        "merge", "a.yml", "c.yml", "-o", "d.yml"
    )


def test_the_selftest_finds_the_known_bytes(accelerated):
    report = accelerated.json("doctor", "--selftest", *accelerated.profile_flags)
    status = {check["check"]: check["status"] for check in report["checks"]}
    assert [status[name] for name in ("weights", "peak", "stage memory")] == ["ok"] * 3
    assert {"four products", "all layers"} <= status.keys()


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["facebook/deit-tiny-distilled-patch16-224", "bert-base-uncased"])
def test_presets_run_on_a_gpu(cuda, model):
    cuda.run("profile", "-m", model, "--random-weights", "-d", "cuda", "-i", 2, "-o", "results.yml")
    assert len(cuda.rows()) == 48


@pytest.mark.gpu
def test_a_hidden_gpu_is_explained(cuda):
    cuda.env["CUDA_VISIBLE_DEVICES"] = ""
    assert "CUDA_VISIBLE_DEVICES=''" in error_line(cuda.profile("-s", 4, status=1))


def test_verify_gives_each_stage_a_device_or_says_that_it_cannot(accelerated):
    accelerated.save_layers(nn.Linear(1024, 2048, bias=False), nn.ReLU())
    accelerated.profile("-s", 1024, "-b", 64, "-i", 2)
    kind = accelerated.results()["settings"]["device"].partition(":")[0]
    flags = ["verify", "results.yml", "--partition", "1,1,2,2", "--microbatches", 2]
    shared = [*flags, "--devices", f"{kind}:0,{kind}:0"]
    assert f"two stages are on {kind}:0" in accelerated.error(*shared)

    report = accelerated.json(*flags, "--oversubscribe")
    assert report["outputs_match"]
    assert kind != "mock" or [place["device"] for place in report["places"]] == ["mock:0", "mock:1"]
    predicted, measured = (report[side]["stages"][0] for side in ("predicted", "measured"))
    assert measured["peak_device_bytes"] == pytest.approx(predicted["peak_device_bytes"], rel=0.1)


def test_the_timeline_has_the_gpu_where_its_library_is_installed(mock):
    mock.save_layers(nn.ReLU())
    (mock.folder / "libnvidia-ml.so.1").symlink_to(ROOT / "build/tests/libmock_nvml.so")
    mock.env["LD_LIBRARY_PATH"] = str(mock.folder)
    mock.profile("-s", 4, "-i", 2, "--timeline")
    timeline = mock.results()["timeline"]
    assert (set(timeline["gpu_percent"]), set(timeline["gpu_bytes"])) == ({73}, {3000})

    mock.env["MOCK_NVML_LACKS_LOAD"] = "1"
    finished = mock.profile("-s", 4, "-i", 2, "--timeline", "--force")
    assert warning(finished, "lacks the GPU's load")
    assert "gpu_percent" not in mock.results()["timeline"]
    assert not warning(finished, "was hot")

    for reason, is_heat in ((0x4, False), (0x20, True)):
        mock.env["MOCK_NVML_SLOWED_BY"] = str(reason)
        assert bool(warning(mock.profile("-s", 4, "-i", 2, "--force"), "GPU lowered")) == is_heat
    del mock.env["MOCK_NVML_SLOWED_BY"]
    mock.env["MOCK_NVML_IS_HOT"] = "1"
    assert warning(mock.profile("-s", 4, "-i", 2, "--force"), "GPU lowered its frequency")
    finished = mock.profile("-s", 4, "-i", 2, "--timeline", "--force", "-d", "mock:1")
    assert warning(finished, "NVML answers with error 2")


def test_a_layer_on_an_accelerator_is_explained(accelerated):
    accelerated.save_layers(nn.Linear(64, 32, bias=False))
    accelerated.profile("-s", 64, "-i", 2, "--ops", 3, "--tensors")
    row = accelerated.rows()[1]
    assert row["flops"] == 2 * 8 * 64 * 32
    loaded = row["tensors"][1]
    assert loaded["added"][0]["device"] == accelerated.results()["settings"]["device"]
    assert loaded["device_allocated_bytes"] >= 64 * 32 * 4


@pytest.mark.gpu
def test_a_real_gpu_has_kernel_times_a_backward_pass_and_a_timeline(cuda):
    cuda.save_layers(nn.Linear(2048, 2048))
    cuda.profile("-s", 2048, "-b", 256, "--ops", 3, "--backward", "--timeline")
    row = cuda.rows()[1]
    assert row["ops"][0]["device_time"] > 0
    assert row["saved_bytes"] == row["bytes_in"]
    assert max(cuda.results()["timeline"]["gpu_bytes"]) > row["weights_bytes"]


def test_a_decoder_keeps_its_cache_on_the_device(accelerated):
    model = decoders.export(accelerated.folder / "layers", "phi3", num_hidden_layers=1)
    accelerated.profile("-p", 10, "-n", 3, "-i", 1, "--no-warmup")
    assert all(point["compute_time"] > 0 for point in accelerated.rows()[2]["points"])
    verdict = accelerated.json("verify", "results.yml", "--stages", 1, "--microbatches", 2)
    decoders.assert_same_tokens(model, verdict)
    assert verdict["measured"]["stages"][0]["kv_cache_bytes"] == 128 * decoders.WINDOW


def test_generation_keeps_attention_from_cudnn_and_a_forward_pass_does_not(mock):
    allowed = mock.folder / "cudnn"
    mock.env["MOCK_CUDNN_FILE"] = str(allowed)
    decoders.export(mock.folder / "decoder", "phi3", num_hidden_layers=1)
    mock.profile("-M", "decoder", "-p", 10, "-n", 3, "-i", 1, "--no-warmup")
    mock.run("verify", "results.yml", "--stages", 1, "--microbatches", 2)
    assert not allowed.exists()
    mock.save_layers(Attends())
    mock.profile("-s", "2,3,4", "-i", 1, "-o", "forward.yml")
    assert allowed.exists()


@pytest.mark.parametrize(("dtype", "copies"), [(torch.float32, 1), (torch.bfloat16, 2)])
def test_the_optimisers_peak_is_of_all_a_stages_weights_at_once(mock, dtype, copies):
    def layer():
        return nn.Sequential(*(nn.Linear(256, 256, bias=False, dtype=dtype) for _ in range(3)))

    mock.save_layers(layer(), layer())
    mock.profile("-s", 256, "-b", 1, "--train", "-i", 1, "--no-warmup")
    peak = copies * 3 * 256 * 256 * 4
    assert [row["optimizer_peak_bytes"] for row in mock.rows().values()] == [peak] * 2

    def planned():
        plan = mock.json("plan", "results.yml", "--stages", 1, "--recompute", "never")
        return plan["stages"][0]["memory_bytes"]

    before, results = planned(), mock.results()
    for row in results["profile_data"]:
        row["optimizer_peak_bytes"] += MB
        row["device_reserved_bytes"] += MB
    write_yaml(mock.results_path, results)
    assert planned() - before == 2 * MB


@pytest.mark.parametrize(
    ("flags", "is_distinct"),
    [([], False), (["--train"], True), (["--train", "--optimizer", "sgd"], False)],
)
def test_training_measures_a_few_layers_if_their_state_would_not_fit(mock, flags, is_distinct):
    mock.env["MOCK_BYTES"] = str(MOCK_CONTEXT_BYTES + 25 * MB)
    mock.save_layers(*(nn.Linear(512, 512) for _ in range(8)))
    mock.profile("-s", 512, "-b", 1, "-i", 1, "--no-warmup", *flags)
    assert any("same_as" in row for row in mock.rows().values()) == is_distinct


@pytest.mark.parametrize(
    "variable",
    ["MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID"],
)
def test_a_rank_takes_the_gpu_of_its_number_on_its_host_under_any_launcher(mock, variable):
    mock.save_layers(nn.ReLU())
    mock.profile("-s", 4, "-i", 1)
    # A launcher within a job of Slurm's hands that job's variables to all its ranks.
    mock.env.update(LOOPBACK, SLURM_LOCALID="0", TMPDIR=str(mock.folder), **{variable: "1"})
    verdict = mock.json("verify", "results.yml", "--stages", 1, "--microbatches", 2, "--host", "a")
    assert verdict["places"][0]["device"] == "mock:1"
