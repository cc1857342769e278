"""One rank of a torch.distributed.pipelining pipeline, which loads only its own stage.

    torchrun --nproc-per-node 2 pipelining_rank.py INPUTS.pt OUTPUTS.pt RESULTS.yml...

Give one results file for equal ranks, or one for each rank, in order. INPUTS.pt holds a tuple of
the model's inputs, for one or more batches of the profiled size.
"""

import os
import sys

import torch
from torch import distributed
from torch.distributed.pipelining import ScheduleGPipe

import shardprof


def main(inputs_file: str, outputs_file: str, *results: str) -> None:
    distributed.init_process_group()
    # One rank plans for all, so that all have the same plan.
    plans: list[shardprof.Plan] = [None]  # type: ignore[list-item]
    if distributed.get_rank() == 0:
        plans = [shardprof.plan(results, stages=distributed.get_world_size(), cuts_for="layers")]
    distributed.broadcast_object_list(plans, device=torch.device("cpu"))
    plan = plans[0]

    place = next((s.device for s in plan.stages if s.rank == distributed.get_rank()), "cpu")
    if place != "cpu" and os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
        place = int(os.environ["LOCAL_RANK"])  # A plan numbers GPUs as those of one machine.
    device = torch.device(place)
    inputs = torch.load(inputs_file, mmap=True)
    size = plan.data["batch_size"]
    stage = plan.pipeline_stage([tensor[:size] for tensor in inputs], device)
    if stage is not None:
        schedule = ScheduleGPipe(stage, len(inputs[0]) // size)
        with torch.no_grad():
            outputs = schedule.step(*(tensor.to(device) for tensor in inputs if stage.is_first))
        if stage.is_last:
            torch.save(outputs, outputs_file)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
