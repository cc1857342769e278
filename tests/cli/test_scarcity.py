"""Too little disk, memory, shared memory or descriptors."""

import fcntl
import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

from support.layers import Gate, Probe
from support.product import error_line


def limit(kind, value):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (value, value))}


def test_missing_folders_are_created_and_a_link_and_a_mode_are_kept(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    target = shardprof.folder / "new/deep/out.yml"
    shardprof.results_path.symlink_to(target)
    shardprof.profile("-s", 1, "-L", 1, "-i", 1)
    target.chmod(0o640)
    shardprof.profile("-i", 1)

    assert shardprof.results_path.is_symlink()
    assert (list(shardprof.rows()), target.stat().st_mode & 0o777) == ([1, 2], 0o640)
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("output", ["/proc/out.yml", "layers/layer1.pt/out.yml", "layers"])
def test_an_unwritable_output_is_found_before_measuring(probed, output):
    probed.save_layers(Probe(probed.log, 1))
    assert "cannot" in error_line(probed.profile("-s", 1, "-o", output, status=1))
    assert probed.passes() == []


def test_a_lock_that_another_program_has_on_the_folder_is_no_obstacle(shardprof):
    shardprof.save_layers(nn.ReLU())
    folder = os.open(shardprof.folder, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    shardprof.profile("-s", 1, "-i", 1)
    os.close(folder)
    assert list(shardprof.rows()) == [1]


def test_a_save_that_runs_out_of_room_leaves_the_previous_file_whole(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    shardprof.profile("-s", 1, "-L", 1, "-i", 300)
    text = shardprof.results_path.read_text()
    no_room = limit(resource.RLIMIT_FSIZE, len(text) + 100)

    assert "cannot write" in error_line(shardprof.profile("-i", 10, status=1, **no_room))
    assert shardprof.results_path.read_text() == text
    assert sorted(path.name for path in shardprof.folder.iterdir()) == ["layers", "results.yml"]


def test_a_200_mb_tensor_crosses_with_a_64_mb_dev_shm(shardprof):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    shardprof.wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.call([*shardprof.wrapper, "true"]):
        pytest.skip("this machine allows no private mount of /dev/shm")
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    shardprof.profile("-s", 50_000_000, "-b", 1, "-i", 1, "--no-warmup")
    assert shardprof.rows()[2]["bytes_in"] == 200_000_000


def test_1000_layers_need_only_1024_descriptors(shardprof):
    folder = shardprof.save_layers(nn.Linear(1, 1))
    for number in range(2, 1001):
        os.link(folder / "layer1.pt", folder / f"layer{number}.pt")
    shardprof.profile("-s", 1, "-i", 1, "--no-warmup", **limit(resource.RLIMIT_NOFILE, 1024))
    assert shardprof.run("show", "results.yml", "--format", "csv").stdout.count(",true,") == 1000


def private_bytes(pid):
    fields = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
    return 1024 * int(fields[fields.index("Private_Dirty:") + 1])


def test_a_model_three_times_the_budget_is_profiled_within_it(probed):
    # Each layer is held in its last pass, when all the workers of its group are alive.
    gates = [Gate(probed, call=2, name=f"gate{number}") for number in range(9)]
    probed.save_layers(*[nn.Sequential(nn.Linear(3000, 3000), gate) for gate in gates])
    flags = ("-s", 3000, "-b", 1, "-i", 1, "--warmup-passes", 1, "--memory-budget", "108MB")
    process = probed.start_profile(*flags, "--mode", "individual,range")
    held = []
    for gate in gates:
        with gate.held():
            sizes = [private_bytes(pid) for pid in probed.processes() if pid != process.pid]
            held.append([size for size in sizes if size > 36e6])
    line = error_line(probed.finish(process, 1))

    assert max(map(len, held)) == 2
    assert max(map(sum, held)) <= 108e6
    assert list(probed.rows()) == list(range(1, 10))
    assert "layers 1-9 failed: its 324 MB of weights do not fit in the 108 MB" in line


class Greedy(nn.Module):
    def forward(self, x):
        return x + torch.empty(1 << 60, dtype=torch.uint8)[0]


def test_a_layer_that_cannot_get_its_memory_is_named(shardprof):
    shardprof.save_layers(nn.ReLU(), Greedy())
    line = error_line(shardprof.profile("-s", 1, status=1))
    assert line.startswith("error: layer 2 failed: ")
    assert "out of memory" in line
    assert list(shardprof.rows()) == [1]


def test_workers_are_the_kernels_first_choice_and_share_only_private_memory(probed):
    gate = Gate(probed, call=1)
    probed.save_layers(gate)
    process = probed.start_profile("-s", 4)
    with gate.held():
        scores = [Path(f"/proc/{pid}/oom_score_adj").read_text() for pid in probed.processes()]
        files = Path(f"/proc/{process.pid}/fd").iterdir()
        modes = {file.stat().st_mode & 0o777 for file in files if "memfd" in str(file.readlink())}
    probed.finish(process)
    assert "1000\n" in scores
    assert modes == {0o600}
