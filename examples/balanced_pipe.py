"""Runs a plan in torchgpipe, which divides a Sequential by a `balance`, as FairScale's Pipe does.

    python balanced_pipe.py INPUTS.pt OUTPUTS.pt RESULTS.yml...

Give one results file for each device. INPUTS.pt holds a tuple of the model's inputs, for one or
more batches of the profiled size. Each stage is loaded straight onto its own device.
"""

import sys

import torch
from torchgpipe import GPipe

import shardprof


def main(inputs_file: str, outputs_file: str, *results: str) -> None:
    plan = shardprof.plan(results, stages=len(results), cuts_for="balance")
    devices = [torch.device(stage.device) for stage in plan.stages]
    stages = [plan.sequential(index, device) for index, device in enumerate(devices)]
    layers = torch.nn.Sequential(*(layer for stage in stages for layer in stage))
    inputs = tuple(tensor.to(devices[0]) for tensor in torch.load(inputs_file))
    chunks = len(inputs[0]) // plan.data["batch_size"]
    pipe = GPipe(layers, balance=[len(stage) for stage in stages], devices=devices, chunks=chunks)
    with torch.no_grad():
        torch.save(pipe.eval()(inputs), outputs_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
