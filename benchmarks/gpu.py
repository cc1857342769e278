"""How well a GPU's rows predict the time of ranges, and the memory that NVML counts for a stage."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.jit._trace import trace  # 2.16 has no torch.jit.trace
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama

from accuracy import time_errors
from harness import absolute_errors, against, json_of, print_heading, print_row, profile, read_yaml

_VIT = ["-m", "google/vit-base-patch16-224", "--random-weights"]
_CONTEXT = 2048
_LLAMA_8B: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "attn_implementation": "sdpa",
}


class _DecodingBlock(nn.Module):
    """Transformers' block for one new token, with a full cache that it overwrites the end of."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.block = modeling_llama.LlamaDecoderLayer(config, 0)
        width = config.hidden_size // config.num_attention_heads
        self.cache = nn.Buffer(torch.randn(2, 1, config.num_key_value_heads or 0, _CONTEXT, width))
        self.rotation = nn.Buffer(torch.rand(2, 1, 1, width))

    def update(self, key: torch.Tensor, value: torch.Tensor, *_: object) -> list[torch.Tensor]:
        keys, values = self.cache[0], self.cache[1]
        keys[:, :, -1:] = key
        values[:, :, -1:] = value
        return [keys, values]

    def forward(self, x: torch.Tensor) -> Any:
        rotation = (self.rotation[0], self.rotation[1])
        return self.block(x, position_embeddings=rotation, past_key_values=self)


def save_decode_step(folder: Path, config: LlamaConfig) -> Path:
    """In bfloat16. The blocks are links to one file, and each is loaded into memory of its own."""

    def save(number: int, layer: nn.Module, example: torch.Tensor) -> None:
        with torch.no_grad():
            traced = trace(layer.bfloat16().eval(), example, check_trace=False)
        traced.save(str(folder / f"{number}.pt"))

    folder.mkdir()
    width, blocks = config.hidden_size, config.num_hidden_layers
    hidden = torch.randn(1, 1, width).bfloat16()
    save(1, nn.Embedding(config.vocab_size, width), torch.zeros(1, 1, dtype=torch.int64))
    save(2, _DecodingBlock(config), hidden)
    for number in range(3, blocks + 2):
        (folder / f"{number}.pt").hardlink_to(folder / "2.pt")
    head = nn.Linear(width, config.vocab_size, bias=False)
    save(blocks + 2, nn.Sequential(modeling_llama.LlamaRMSNorm(width), head), hidden)
    return folder


def _report(name: str, path: Path, flags: Sequence[str | Path], layers: int) -> None:
    half, quarter = layers // 2, layers // 4
    ranges = f"1-{layers},1-{quarter},{quarter + 1}-{half},{half + 1}-{layers}"
    # All rows must be taken in the same rounds, so nearly all of the GPU is allowed.
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    budget = f"{int(subprocess.check_output(query)) * 0.95:.0f}MiB"
    profile(path, *flags, "-d", "cuda", "--ranges", ranges, "--device-memory-budget", budget)
    results = read_yaml(path)
    errors = time_errors(results)
    rows = results["profile_data"]
    whole = next(
        row for row in results["ranges"] if row["layer_end"] - row["layer_start"] + 1 == layers
    )
    plain = sum(row["compute_time"] for row in rows) / whole["compute_time"] - 1

    halves = f"1,{half},{half + 1},{layers}"
    run = json_of("verify", path, "--partition", halves, "--oversubscribe", "--microbatches", 10)
    stages = list(zip(run["predicted"]["stages"], run["measured"]["stages"], strict=True))
    memory = max((a["peak_device_bytes"] / b["peak_device_bytes"] - 1 for a, b in stages), key=abs)
    middle, worst = absolute_errors(errors)
    print_row(
        [
            name,
            f"{whole['compute_time'] * 1e3:.2f} ms",
            f"{plain:+.1%}",
            against(f"{middle:.1%}", middle <= 0.03),
            against(f"{worst:.1%}", worst <= 0.03),
            against(f"{memory:+.1%}", abs(memory) <= 0.02),
            stages[0][1]["device_bytes_from"],
        ]
    )


def report_gpu(folder: Path) -> None:
    print_heading(
        [
            *("Model", "A pass", "Plain sum", "Time: median range (3%)", "Worst range (3%)"),
            *("Memory: worst stage (2%)", "Counted by the"),
        ]
    )
    for batch in ("1", "8", "64"):
        _report(f"ViT-B, batch {batch}", folder / f"gpu-vit-{batch}.yml", [*_VIT, "-b", batch], 48)
    config = LlamaConfig(**_LLAMA_8B)
    layers = save_decode_step(folder / "decode", config)
    flags: list[str | Path] = ["-M", layers, "-s", "1:int64", "-b", "1"]
    _report("8B decode step", folder / "gpu-decode.yml", flags, config.num_hidden_layers + 2)
