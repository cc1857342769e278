"""Prints the resident bytes of a process that is ready to run a stage for a plan's consumer.

It has the consumer's libraries, as far as they are installed, and has computed a little, but holds
no model.
"""

import contextlib
import importlib
import os
import sys
from pathlib import Path

from shardprof_export import quiet
from shardprof_export.errors import ExportError, require

_MODEL_CODE = ("transformers.modeling_utils", "transformers.modeling_layers")
_PIPELINING = ("torch.distributed.pipelining", "torch._dynamo")
_LIBRARIES = {
    "split-spec": (*_PIPELINING, *_MODEL_CODE),
    "device-map": ("accelerate", *_MODEL_CODE),
    "vllm": ("vllm.engine.arg_utils", *_MODEL_CODE),
    "sglang": ("sglang.srt.server_args", *_MODEL_CODE),
    "megatron": ("megatron.core", "torch._dynamo"),
    "torchtitan": ("torchtitan.distributed", *_PIPELINING),
    "deepspeed": ("deepspeed", "torch._dynamo"),
    "balance": (),
    "layers": _PIPELINING,
}


def resident_bytes(consumer: str) -> int:
    require("torch")
    import torch  # noqa: PLC0415

    for name in _LIBRARIES[consumer]:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    square = torch.ones(512, 512)
    (square @ square + square).relu().softmax(-1)
    pages = int(Path("/proc/self/statm").read_text("ascii").split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


if __name__ == "__main__":
    try:
        with quiet.libraries(), contextlib.redirect_stdout(sys.stderr):
            found = resident_bytes(sys.argv[1])
    except ExportError as error:
        print(error)
        sys.exit(1)
    print(found)
