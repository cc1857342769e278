"""How true a plan for tensor ranks is, and how fast requests and layouts are planned."""

import random
import statistics
from pathlib import Path

import torch
import transformers

from generation import MODEL
from harness import (
    Argument,
    against,
    error_cell,
    json_of,
    print_heading,
    print_row,
    profile,
    shardprof,
)
from large_models import SHAPES, save_config

LENGTHS = ("-p", 64, "-n", 16)


def save_model(folder: Path, kind: str = "llama", **sizes: object) -> Path:
    """By default it is like SmolLM2-135M, but with heads that two ranks can divide."""
    own = {"vocab_size": 49152, "hidden_size": 768, "intermediate_size": 2048}
    own |= {"num_attention_heads": 12, "num_key_value_heads": 4, "num_hidden_layers": 12}
    config = transformers.AutoConfig.for_model(
        kind, **own | sizes, tie_word_embeddings=True, initializer_range=0.05
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def report_tensor_ranks(runs: int, folder: Path) -> None:
    model, results = save_model(folder / "served"), folder / "ranks.yml"
    degree = ("--tensor-parallel", 2)
    times, memories = [], []
    for _ in range(runs):
        profile(results, "-m", model, *LENGTHS, *degree, "--threads", 1, "--max-time", 10)
        found = json_of("verify", results, "--stages", 1, *degree)
        times.append(found["errors"]["tpot_s"]["total"])
        ours, real = (found[side]["stages"][0] for side in ("predicted", "measured"))
        memories.append(ours["peak_rss_bytes"] / real["peak_rss_bytes"] - 1)
    least, most = min(memories), max(memories)
    memory = against(f"{least:+.1%} to {most:+.1%}", least >= -0.02 and most <= 0.05)
    print_heading(["Two ranks on gloo", "Error"])
    print_row(["Time per token", error_cell(times, 0.1)])
    print_row(["The larger rank's memory", memory])


def report_serving_speed(runs: int, folder: Path) -> None:
    model = save_config(folder / "70B", SHAPES["Llama-3.1-70B"])
    results, trace = folder / "70B.yml", folder / "requests.csv"
    shape = ("--random-weights", "--dtype", "bfloat16", "-p", 16, "-n", 8, "--no-trial")
    quick = ("-i", 1, "--warmup-passes", 1, "--threads", 1)
    profile(results, "-m", model, *shape, *quick, "--tensor-parallel", "2,4,8")
    lengths = random.Random(0)
    rows = (f"{lengths.randint(50, 1600)},{lengths.randint(10, 400)}\n" for _ in range(10_000))
    trace.write_text("prompt,gen\n" + "".join(rows))
    common: tuple[Argument, ...] = (results, "--interconnect", "300GB/s", "--bandwidth", "100Gbps")
    common += ("--requests", trace, "--format", "vllm-serve", "--runtime-memory", "1GB")
    one = ("--stages", 1, "--memory", "400GB")
    cluster = ("--stages", 4, "--devices-per-host", 8, "--memory", "80GB")
    print_heading(["Whole `plan` for 10,000 requests and a 70B shape", "Time"])
    for name, hosts, target_s in (("On one device", one, 1), ("On 4 hosts of 8", cluster, 10)):
        seconds = statistics.median(shardprof("plan", *common, *hosts) for _ in range(runs))
        print_row([name, against(f"{seconds:.2f} s", seconds <= target_s)])
