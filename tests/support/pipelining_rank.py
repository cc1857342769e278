"""One rank of torch.distributed.pipelining: pipelining_rank.py MODEL_FOLDER SPLIT_SPEC_FILE."""

import json
import runpy
import sys
from pathlib import Path

import torch
import transformers
from torch import distributed
from torch.distributed.pipelining import ScheduleGPipe, pipeline

MICROBATCHES = 2


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, config.architectures[0])
    model = model_class.from_pretrained(folder, attn_implementation="eager").eval()
    model.config.use_cache = False
    if config.model_type == "gpt2":
        return model, torch.randint(config.vocab_size, (4, 6))
    return model, torch.randn(4, 3, config.image_size, config.image_size)


def main(folder, spec_file):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    torch.manual_seed(0)
    model, batch = load(folder)
    with torch.no_grad():
        expected = model(batch).logits
    spec = runpy.run_path(spec_file)["split_spec"]
    pipe = pipeline(model, mb_args=(batch.chunk(MICROBATCHES)[0],), split_spec=spec)
    stage = pipe.build_stage(rank, torch.device("cpu"))
    with torch.no_grad():
        output = ScheduleGPipe(stage, MICROBATCHES).step(*([batch] if rank == 0 else []))
    if rank == 1:
        torch.testing.assert_close(output[0] if isinstance(output, tuple) else output, expected)
    names = [name for name, _ in pipe.get_stage_module(rank).named_parameters()]
    Path(f"rank{rank}.json").write_text(json.dumps(names))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
