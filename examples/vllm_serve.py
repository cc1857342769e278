"""Starts vLLM on one machine's GPUs with the plan's partition. Each of its workers loads one stage.

    python vllm_serve.py MODEL RESULTS.yml...

Give one results file for each GPU.
"""

import os
import sys

import shardprof


def main(model: str, *results: str) -> None:
    plan = shardprof.plan(results, stages=len(results), cuts_for="vllm")
    name, _, counts = plan.format("vllm").strip().partition("=")
    os.environ[name] = counts
    # A plan's numbers count among the GPUs that are visible.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    numbers = [stage.device for stage in plan.stages if isinstance(stage.device, int)]
    if numbers:
        gpus = (visible[number] if visible[0] else str(number) for number in numbers)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    os.execvp("vllm", ["vllm", "serve", model, f"--pipeline-parallel-size={len(plan.stages)}"])


if __name__ == "__main__":
    main(*sys.argv[1:])
