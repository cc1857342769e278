"""Runs the stages in this folder one after another, on made-up inputs. It needs only PyTorch.

    python run.py [BATCH_SIZE]

To deploy them, give each host its stage, and send what one stage returns to the next.
stages.json has the host, the inputs and the outputs of each.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).parent


def load(stage: dict[str, Any]) -> Any:
    path = str(FOLDER / stage["file"])
    if path.endswith(".pt2"):
        return torch._inductor.aoti_load_package(path)
    return torch.jit.load(path, map_location=stage["device"])


def made_up(spec: dict[str, Any], device: str, **axes: int) -> torch.Tensor:
    """A size is a number, an axis such as `batch`, or a multiple such as `12*batch`."""
    parts = (str(size).rpartition("*") for size in spec["shape"])
    sizes = [int(factor or 1) * (axes.get(name) or int(name)) for factor, _, name in parts]
    dtype = getattr(torch, spec["dtype"].removeprefix("torch."))
    if dtype.is_floating_point:
        return torch.randn(sizes, dtype=dtype, device=device)
    if "limit" in spec:
        return torch.randint(spec["limit"], sizes, dtype=dtype, device=device)
    return torch.ones(sizes, dtype=dtype, device=device)


def forward(stages: list[dict[str, Any]], batch: int) -> Any:
    value: Any = tuple(made_up(spec, "cpu", batch=batch) for spec in stages[0]["inputs"])
    for stage in stages:
        given = value if isinstance(value, tuple | list) else [value]
        moved = (one.to(stage["device"]) if torch.is_tensor(one) else one for one in given)
        value = load(stage)(*moved)
    return value


def generate(stages: list[dict[str, Any]], users: int, prompt: int, gen: int) -> torch.Tensor:
    """A stage takes its input, the position of that input's first token, and its cache."""
    modules = [load(stage) for stage in stages]
    caches = [
        [
            made_up(spec, stage["device"], batch=users, context=slots).zero_()
            for cache in stage["caches"]
            for slots in [min(prompt + gen, cache.get("window", prompt + gen))]
            for spec in cache["tensors"]
        ]
        for stage in stages
    ]
    tokens = made_up(stages[0]["inputs"][0], "cpu", batch=users, tokens=prompt)
    for step in range(gen):
        start = prompt + step - 1 if step else 0
        value = tokens[:, start:].contiguous()
        for stage, module, cache in zip(stages, modules, caches, strict=True):
            place = stage["device"] if stage["file"].endswith(".pt2") else "cpu"
            value = module(value.to(stage["device"]), torch.tensor(start, device=place), *cache)
        tokens = torch.cat([tokens, value.argmax(-1, keepdim=True).cpu()], 1)
    return tokens


if __name__ == "__main__":
    plan = json.loads((FOLDER / "stages.json").read_text(encoding="utf-8"))
    size = int(sys.argv[1]) if len(sys.argv) > 1 else plan["batch_size"]
    with torch.no_grad():
        if "prompt" in plan:
            print(generate(plan["stages"], size, plan["prompt"], plan["gen"]).tolist())
        else:
            print(forward(plan["stages"], size))
