"""One rank that trains the stages of an interleaved plan in PyTorch, and writes its findings."""

import json
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.pipelining import ScheduleInterleaved1F1B

import shardprof

distributed.init_process_group("gloo")
plan = shardprof.plan("results.yml", stages=2, microbatches=4, schedule="interleaved")
inputs, targets = torch.load("batch.pt")
stages = plan.pipeline_stages([inputs[:2]])
schedule = ScheduleInterleaved1F1B(stages, plan.microbatches, torch.nn.functional.mse_loss)
schedule.step(*([inputs] if stages[0].is_first else []), target=targets)
squares = sum(w.grad.square().sum().item() for stage in stages for w in stage.submod.parameters())
found = {"stages": [stage.stage_index for stage in stages], "squares": squares}
Path(f"rank{distributed.get_rank()}.json").write_text(json.dumps(found))
distributed.destroy_process_group()
