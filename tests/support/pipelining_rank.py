"""One rank that splits the whole of ./model by a plan's spec: pipelining_rank.py RESULTS..."""

import json
import runpy
import sys
from pathlib import Path

import torch
import transformers
from torch import distributed
from torch.distributed.pipelining import ScheduleGPipe, pipeline

import shardprof

MICROBATCHES = 2


def main(*results):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    config = transformers.AutoConfig.from_pretrained("model")
    model_class = getattr(transformers, config.architectures[0])
    model = model_class.from_pretrained("model", attn_implementation="eager").eval()
    inputs = torch.load("inputs.pt")

    plan = shardprof.plan(results, cuts_for="split-spec", runtime_memory="1MB")
    Path(f"spec{rank}.py").write_text(plan.format("split-spec"))
    printed = runpy.run_path(f"spec{rank}.py")
    assert printed["split_spec"] == plan.split_spec()
    index = printed["stage_ranks"].index(rank)

    example = {name: value.chunk(MICROBATCHES)[0] for name, value in inputs.items()}
    pipe = pipeline(model, mb_args=(), mb_kwargs=example, split_spec=plan.split_spec())
    stage = pipe.build_stage(index, torch.device("cpu"))
    stage.stage_index_to_group_rank = dict(enumerate(printed["stage_ranks"]))
    with torch.no_grad():
        output = ScheduleGPipe(stage, MICROBATCHES).step(**(inputs if stage.is_first else {}))
    if stage.is_last:
        torch.save(output, "outputs.pt")
    names = [name for name, _ in pipe.get_stage_module(index).named_parameters()]
    Path(f"rank{rank}.json").write_text(json.dumps(names))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
