"""kill -9 of the orchestrator at seeded moments, each followed by a resume.

A kill may lose two seconds of passes. `make test` makes a few kills and counts the passes lost,
as a busy machine only makes those fewer. `make soak` makes SHARDPROF_KILLS kills, and goes by the
clock as well.
"""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from support.product import Product, files_left_by, shared_files, wait_until

SOAK = int(os.environ.get("SHARDPROF_KILLS", "0"))
LAYERS, ITERATIONS, PASS_S = 4, 30, 0.025
MOST_LOST_S = 2
MOST_LOST_PASSES = round(MOST_LOST_S / PASS_S)


class Slow(nn.Module):
    def __init__(self, tag):
        super().__init__()
        self.tag = tag
        self.seconds = PASS_S

    def forward(self, x):
        x = torch.ops.probe.nap(x @ x, self.seconds)
        return torch.ops.probe.record(x * 0, "probe.jsonl", self.tag)


def pass_ends(product):
    """By layer, when each of its samples ended. Any later passes are those of a reference."""
    passes = product.passes()
    return {
        layer: [seen["time"] for seen in passes if seen["tag"] == layer][:ITERATIONS]
        for layer in range(1, LAYERS + 1)
    }


def kill_and_resume(parent, seed):
    """Returns how long before the kill the oldest lost pass had ended, and the samples saved."""
    chance = random.Random(seed)
    product = Product(parent.folder / str(seed))
    product.folder.mkdir()
    product.profile_flags = [*parent.profile_flags, "-M", parent.folder / "layers", "-s", "64,64"]
    flags = ["-i", ITERATIONS, "--no-warmup"]
    flags += chance.choice([[], [], ["--spawn", "exec"], ["--memory-budget", "1B"]])
    before = shared_files()
    with product.start_profile(*flags) as process:
        if seed == 1:  # one kill is sure to come after more passes than may be lost
            wait_until(lambda: len(product.passes()) > MOST_LOST_PASSES or process.poll())
        else:
            time.sleep(chance.uniform(0, 1.3 * LAYERS * ITERATIONS * PASS_S))
        pids = product.processes()
        process.kill()
        killed_at = time.monotonic()
    wait_until(lambda: not product.processes())

    saved = product.samples()
    pids += [seen["pid"] for seen in product.passes()]
    assert not files_left_by(pids, before)
    lost = [
        end
        for layer, ends in pass_ends(product).items()
        for end in ends[len(saved.get(layer, [])) :]
    ]
    assert len(lost) <= MOST_LOST_PASSES

    product.profile(*flags)
    final = product.samples()
    assert [len(samples) for samples in final.values()] == [ITERATIONS] * LAYERS
    assert {layer: final[layer][: len(saved[layer])] for layer in saved} == saved
    assert sorted(path.name for path in product.folder.iterdir()) == ["probe.jsonl", "results.yml"]
    return killed_at - min(lost, default=killed_at), sum(map(len, saved.values()))


def test_a_killed_sweep_leaves_a_valid_file_and_nothing_else_and_resumes(probed):
    probed.save_layers(*map(Slow, range(1, LAYERS + 1)))
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(lambda seed: kill_and_resume(probed, seed), range(SOAK or 6)))
    lost_s = max(lost for lost, _ in outcomes)
    partial = sum(0 < saved < LAYERS * ITERATIONS for _, saved in outcomes)
    print(f"{len(outcomes)} kills, {partial} with a partial file; oldest pass lost: {lost_s:.2f} s")
    assert any(saved for _, saved in outcomes)
    if SOAK:
        assert lost_s <= MOST_LOST_S
        assert partial > SOAK / 4
