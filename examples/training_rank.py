"""One rank that trains a language model of transformers in torch.distributed.pipelining.

    shardprof plan RESULTS.yml --stages 2 --cuts-for split-spec --format json > PLAN.json
    export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=-1   # keep freed memory, as the profile did
    torchrun --nproc-per-node 2 training_rank.py MODEL TOKENS STEPS PLAN.json...

It takes steps on made-up tokens, and prints the loss and the time of each. Given several plans, it
takes their steps in turns.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import distributed
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe, SplitPoint, pipeline


def loss_of(output: Any, labels: torch.Tensor) -> torch.Tensor:
    logits = output if isinstance(output, torch.Tensor) else output[0]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def build(name: str, tokens: int, plan: dict[str, Any]) -> Callable[[], float]:
    """Returns a function that takes one step, and gives its loss on the last stage."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False).train()
    size, count = plan["batch_size"], plan["microbatches"]
    seeded = torch.Generator().manual_seed(0)
    text = torch.randint(model.config.vocab_size, (size * count, tokens + 1), generator=seeded)
    inputs, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()

    spec = dict.fromkeys(plan["split_points"], SplitPoint.BEGINNING)
    pipe = pipeline(model, mb_args=(inputs[:size],), split_spec=spec)
    ranks = [stage["rank"] for stage in plan["stages"]]
    stage: Any = pipe.build_stage(ranks.index(distributed.get_rank()), torch.device("cpu"))
    stage.stage_index_to_group_rank = dict(enumerate(ranks))
    schedule = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}[plan["schedule"]](
        stage, count, loss_of
    )
    weights = list(stage.submod.parameters())
    optimizer = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[plan["optimizer"]](weights)

    # Pipelining gives the first and the last stage each a copy of a tied embedding.
    table = model.get_input_embeddings().weight
    is_tied = table is model.get_output_embeddings().weight and len(ranks) > 1
    ends = distributed.new_group([ranks[0], ranks[-1]]) if is_tied else None
    tied = [w for w in weights if is_tied and w.shape == table.shape and w.equal(table)]

    def step() -> float:
        losses: list[torch.Tensor] = []
        given = [inputs] if stage.is_first else []
        schedule.step(*given, target=labels, losses=losses, return_outputs=False)
        for weight in tied:
            if weight.grad is not None:  # A stage can hold a further copy that it never uses.
                distributed.all_reduce(weight.grad, group=ends)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return float(sum(loss.item() for loss in losses) / count)

    return step


def main(name: str, tokens: str, steps: str, *plan_files: str) -> None:
    distributed.init_process_group("gloo")
    plans = {file: json.loads(Path(file).read_text("utf-8")) for file in plan_files}
    takers = {file: build(name, int(tokens), plan) for file, plan in plans.items()}
    for _ in range(int(steps)):
        for file, step in takers.items():
            distributed.barrier()
            start = time.perf_counter()
            loss = step()
            distributed.barrier()
            if distributed.get_rank() == plans[file]["stages"][-1]["rank"]:
                seconds = time.perf_counter() - start
                print(json.dumps({"plan": file, "loss": loss, "seconds": seconds}), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
