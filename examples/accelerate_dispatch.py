"""Loads each part of a Hugging Face model straight onto the device that the plan gives it.

    python accelerate_dispatch.py MODEL INPUTS.pt OUTPUTS.pt RESULTS.yml...

Give one results file for each device. INPUTS.pt holds a dict of the model's inputs, by name.
"""

import sys

import torch
import transformers

import shardprof


def main(name: str, inputs_file: str, outputs_file: str, *results: str) -> None:
    plan = shardprof.plan(results, stages=len(results), cuts_for="device-map")
    config = transformers.AutoConfig.from_pretrained(name)
    model_class = getattr(transformers, config.architectures[0])
    model = model_class.from_pretrained(name, device_map=plan.device_map())
    inputs = {key: tensor.to(model.device) for key, tensor in torch.load(inputs_file).items()}
    with torch.no_grad():
        torch.save(model(**inputs)[0].cpu(), outputs_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
