"""kill -9 of the orchestrator at seeded moments, each followed by a resume.

`make test` makes a few kills. `make soak` makes SHARDPROF_KILLS of them, and also holds the age of
the oldest pass lost to two seconds, which a busy machine could not promise.
"""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

from support.product import Product, wait_until

SOAK = int(os.environ.get("SHARDPROF_KILLS", "0"))
LAYERS, ITERATIONS, PASS_S = 4, 30, 0.025


class Slow(nn.Module):
    def __init__(self, tag):
        super().__init__()
        self.tag = tag
        self.seconds = PASS_S

    def forward(self, x):
        x = torch.ops.probe.nap(x @ x, self.seconds)
        return torch.ops.probe.record(x * 0, "probe.jsonl", self.tag)


def kill_and_resume(parent, seed):
    """Returns how long before the kill the oldest lost pass had ended, and the samples saved."""
    chance = random.Random(seed)
    product = Product(parent.folder / str(seed))
    product.folder.mkdir()
    product.profile_flags = [*parent.profile_flags, "-M", parent.folder / "layers", "-s", "64,64"]
    flags = ["-i", ITERATIONS, "--no-warmup"]
    flags += chance.choice([[], [], ["--spawn", "exec"], ["--memory-budget", 1]])
    with product.start_profile(*flags) as process:
        time.sleep(chance.uniform(0, 1.3 * LAYERS * ITERATIONS * PASS_S))
        pids = product.processes()
        process.kill()
        killed_at = time.monotonic()
    wait_until(lambda: not product.processes())

    passes, saved = product.passes(), product.samples()
    pids += [seen["pid"] for seen in passes]
    assert not [path for pid in pids for path in Path("/dev/shm").glob(f"*_{pid}_*")]
    lost_s = 0.0
    for layer in range(1, LAYERS + 1):
        ends = [seen["time"] for seen in passes if seen["tag"] == layer]
        lost_s = max([lost_s, *(killed_at - end for end in ends[len(saved.get(layer, [])) :])])

    product.profile(*flags)
    final = product.samples()
    assert [len(samples) for samples in final.values()] == [ITERATIONS] * LAYERS
    assert {layer: final[layer][: len(saved[layer])] for layer in saved} == saved
    assert sorted(path.name for path in product.folder.iterdir()) == ["probe.jsonl", "results.yml"]
    return lost_s, sum(map(len, saved.values()))


def test_a_killed_sweep_leaves_a_valid_file_and_nothing_else_and_resumes(probed):
    probed.save_layers(*map(Slow, range(1, LAYERS + 1)))
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(lambda seed: kill_and_resume(probed, seed), range(SOAK or 6)))
    lost_s = max(lost for lost, _ in outcomes)
    partial = sum(0 < saved < LAYERS * ITERATIONS for _, saved in outcomes)
    print(f"{len(outcomes)} kills, {partial} with a partial file; oldest pass lost: {lost_s:.2f} s")
    if SOAK:
        assert lost_s <= 2
        assert partial > SOAK / 4
