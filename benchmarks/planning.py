"""How fast `plan` is on large clusters."""

import json
import random
import time
from pathlib import Path
from typing import Any

import yaml

from harness import Argument, against, json_of, peak_megabytes, print_heading, print_row

# Layers, types, hosts of each, and the target in seconds.
_SIZES = [(128, 4, 8, 1), (128, 12, 1, 1), (512, 3, 8, 1), (512, 20, 10, 10)]
_MOST_MEGABYTES = 100
# Layers, unequal hosts, the target in seconds, and what is asked.
_DECODERS = [
    (80, 8, 10, ["--max-tpot 500ms"]),
    (80, 12, 2, ["--users 16"]),
    (80, 12, 10, ["--max-tpot 500ms"]),
    (126, 64, 10, ["--users 256", "--max-tpot 400ms", "--max-tpot 1s", "--max-tpot 5s"]),
]
_MOST_FOR_DECODERS = 300


def _write_cluster(folder: Path, layers: int, types: int, hosts: int, seed: int) -> list[Argument]:
    """PipeEdge's three files, for types whose speeds differ by layer.

    With an odd seed memory binds. With an even one the links do, and types agree on no layer.
    """
    draw = random.Random(seed).uniform
    times = [draw(0.02, 0.4) for _ in range(layers)]
    model = {
        "layers": layers,
        "mem_MB": [draw(5, 45) for _ in range(layers)],
        "parameters_in": 150_000,
        "parameters_out": [int(draw(100_000, 800_000)) for _ in range(layers)],
    }

    def device_type() -> dict[str, object]:
        speed = draw(0.5, 2)
        measured = [time_s * speed * draw(0.8, 1.25) for time_s in times]
        memory = 130 + 25 * layers / (types * hosts) * draw(1.2, 3)
        bandwidth = draw(200, 2000)
        if seed % 2 == 0:
            measured = [speed * draw(0.02, 0.4) for _ in times]
            memory, bandwidth = 100 * memory, 100 if draw(0, 1) < 0.5 else 1000
        return {
            "mem_MB": memory,
            "bw_Mbps": bandwidth,
            "model_profiles": {
                "m": [{"dtype": "torch.float32", "batch_size": 8, "time_s": measured}]
            },
        }

    files = {
        "-M": {"m": model},
        "-T": {f"t{kind}": device_type() for kind in range(types)},
        "-D": {f"t{kind}": [f"h{kind}-{i}" for i in range(hosts)] for kind in range(types)},
    }
    flags: list[Argument] = ["-m", "m"]
    for flag, content in files.items():
        path = folder / f"cluster{flag}.yml"
        path.write_text(yaml.safe_dump(content), encoding="utf-8")
        flags += [flag, path]
    return flags


def _write_decoders(folder: Path, blocks: int, hosts: int) -> Path:
    """Stretches the example profile of generation to so many blocks, once for each host."""
    draw = random.Random(hosts).uniform
    text = (Path(__file__).parents[1] / "results/smollm2-cpu.yml").read_text(encoding="utf-8")
    results = yaml.load(text, yaml.CSafeLoader)
    (embedding, *old, head), structure = results["profile_data"], results["structure"]
    names = [f"model.layers.{index}" for index in range(blocks)]
    results["structure"] = [
        structure[0],
        *({"module": n, "blocks": 1} for n in names),
        structure[-1],
    ]
    model = [embedding, *(old[i % len(old)] | {"name": name} for i, name in enumerate(names)), head]

    def scaled(one: dict[str, Any], samples: list[float], factor: float) -> dict[str, Any]:
        return one | {"time": factor * one["time"], "samples": [factor * s for s in samples[:10]]}

    types = {}
    for host in range(hosts):
        rows = []
        for number, row in enumerate(model, 1):
            factor = (0.5 + 1.5 * host / hosts) * draw(0.95, 1.05)
            own = scaled(row, row["timing"]["samples"], factor) | {"layer": number, "factors": []}
            own["timing"] = {"samples": own.pop("samples")}
            rows.append(own | {"points": [scaled(p, p["samples"], factor) for p in row["points"]]})
        own = results | {"profile_data": rows, "layers": len(rows), "ranges": []}
        text = json.dumps(own, indent=0)
        (folder / f"host{host}.yml").write_text(text, encoding="utf-8")
        types[f"t{host}"] = {
            "results": f"host{host}.yml",
            "hosts": 1,
            "memory": f"{draw(1, 2):.2f}GB",
            "bandwidth": f"{draw(1, 10):.1f}Gbps",
            "latency": "0.3ms",
        }
    (folder / "decoders.yml").write_text(yaml.safe_dump({"types": types}), encoding="utf-8")
    return folder / "decoders.yml"


def _report_generation(folder: Path) -> None:
    print_heading(["Layers", "Unequal hosts", "Flags", "Search", "Time", "Memory"])
    for layers, hosts, target_s, questions in _DECODERS:
        cluster = _write_decoders(folder, layers - 2, hosts)
        for question in questions:
            flags: list[Argument] = ["--cluster", cluster, *question.split()]
            start = time.perf_counter()
            plan = json_of("plan", *flags)
            seconds = time.perf_counter() - start
            megabytes = peak_megabytes("plan", *flags, every_s=0.01)
            gap = plan["tpot_s"] / plan["lower_bound_s"] - 1
            print_row(
                [
                    *(str(layers), str(hosts), f"`{question}`"),
                    "exact" if plan["exact"] else f"within {gap:.1%} of the best",
                    against(f"{seconds:.1f} s", seconds < target_s),
                    against(f"{megabytes:.0f} MB", megabytes < _MOST_FOR_DECODERS),
                ]
            )


def report_planner(runs: int, folder: Path) -> None:
    print_heading(["Layers", "Types x hosts", "Search", "Longest time", "Most memory", "Target"])
    for layers, types, hosts, target_s in _SIZES:
        seconds, megabytes, gaps, exact = [], [], [], True
        for seed in range(runs):
            flags = _write_cluster(folder, layers, types, hosts, seed)
            start = time.perf_counter()
            plan = json_of("plan", *flags)
            seconds.append(time.perf_counter() - start)
            megabytes.append(peak_megabytes("plan", *flags, every_s=0.001))
            gaps.append(plan["bottleneck_s"] / plan["lower_bound_s"] - 1)
            exact = exact and plan["exact"]
        must_be_exact = target_s == 1
        search = "exact" if exact else f"within {max(gaps):.2%} of the best"
        print_row(
            [
                str(layers),
                f"{types} x {hosts}",
                against(search, exact or not must_be_exact),
                against(f"{max(seconds):.2f} s", max(seconds) < target_s),
                against(f"{max(megabytes):.0f} MB", max(megabytes) < _MOST_MEGABYTES),
                f"{target_s} s" + (f", {_MOST_MEGABYTES} MB" if must_be_exact else ""),
            ]
        )
    _report_generation(folder)
