"""Starts one rank of PipeEdge's runtime with the plan's partition. It loads only its own stage.

    python pipeedge_rank.py RUNTIME.py RANK RESULTS.yml... [-- FLAGS_OF_THE_RUNTIME...]

Give one results file for each rank, in order.
"""

import os
import sys

import shardprof


def main(runtime: str, rank: str, *words: str) -> None:
    end = words.index("--") if "--" in words else len(words)
    results, flags = words[:end], words[end + 1 :]
    plan = shardprof.plan(results, stages=len(results))
    partition = ",".join(f"{stage.layer_start},{stage.layer_end}" for stage in plan.stages)
    order = ",".join(str(stage.rank) for stage in plan.stages)
    schedule = ["-pt", partition, "-r", order, "-D", str(plan.stages[0].rank)]
    command = [runtime, rank, str(len(results)), *schedule, *flags]
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
