"""Times the collectives between a host's devices: DEVICE_KIND DEGREE THREADS BYTES...

It prints a list for the results' `collectives`. A collective's time is what it adds to a run of
products, since in a model the ranks also wait for each other, and find their caches cold.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import multiprocessing

from shardprof_export import openmp
from shardprof_export.eager.ranks import Rank
from shardprof_export.errors import summarise

_ROUNDS = 7
_WIDTH, _MATRICES = 1024, 16
_MOST_CALLS, _BYTES_IN_ROUND = 48, 32 << 20


def _seconds_added(
    ranks: Rank, weights: torch.Tensor, join: Callable[[torch.Tensor], object], elements: int
) -> float:
    own = torch.zeros(1, elements, device=ranks.device)
    calls = max(min(_MOST_CALLS, _BYTES_IN_ROUND // own.nbytes), 2)

    def run(step: Callable[[torch.Tensor], object]) -> float:
        ranks.add_up(own[:, :1]).item()  # The ranks start together.
        start = time.perf_counter()
        for call in range(calls):
            last = weights[call % _MATRICES] @ weights[0, 0]
            step(own)
        last[0].item()
        return (time.perf_counter() - start) / calls

    added = [run(join) - run(lambda _: None) for _ in range(_ROUNDS + 1)]
    return max(statistics.median(added[1:]), 0)


@torch.no_grad()
def _measure(
    rank: int, kind: str, degree: int, threads: int, sizes: Sequence[int], folder: Path
) -> None:
    ranks = Rank(degree, rank, str(folder / "meeting"))
    if kind == "cpu":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank * threads :][:threads])
    else:
        ranks.device = torch.device(kind, rank)
    torch.set_num_threads(threads)
    weights = torch.ones(_MATRICES, _WIDTH, _WIDTH, device=ranks.device)
    found = [
        {
            "bytes": size,
            "all_reduce_time": _seconds_added(ranks, weights, ranks.add_up, size // 4),
            "all_gather_time": _seconds_added(ranks, weights, ranks.gather, size // 4 // degree),
        }
        for size in sizes
    ]
    if rank == 0:
        (folder / "times").write_text(json.dumps(found), "ascii")
    torch.distributed.destroy_process_group()


def main(kind: str, degree: int, threads: int, sizes: Sequence[int]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        arguments = (kind, degree, threads, sizes, Path(folder))
        try:
            multiprocessing.start_processes(_measure, arguments, degree, start_method="fork")  # type: ignore[attr-defined,no-untyped-call]
        except multiprocessing.ProcessExitedException as error:  # type: ignore[attr-defined]
            print(summarise(error))
            return 1
        except multiprocessing.ProcessRaisedException as error:  # type: ignore[attr-defined]
            print(str(error).strip().splitlines()[-1])
            return 1
        print((Path(folder) / "times").read_text("ascii"))
    return 0


if __name__ == "__main__":
    openmp.unregister()
    numbers = [int(word) for word in sys.argv[2:]]
    sys.exit(main(sys.argv[1], numbers[0], numbers[1], numbers[2:]))
