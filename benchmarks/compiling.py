"""How well plans come true under AOTInductor, and what its layers add up to."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from accuracy import MODELS
from generation import MODEL as DECODER
from harness import (
    PROGRAM,
    CheckError,
    against,
    json_of,
    print_heading,
    print_row,
    profile,
    read_yaml,
    shardprof,
    stdout_of,
)
from tally import COLUMNS, Runs, Tally

_CHECKED_BATCH = 5
_MOST_DIFFERENCE = 1e-4
_COMPILED = ("--runtime", "aoti", "--threads", 1)


def _count_compilations(results: Path, *flags: str | int) -> tuple[int, float]:
    """And the seconds that the profile took."""
    results.unlink(missing_ok=True)
    command = [str(word) for word in (PROGRAM, "profile", "-o", results, *flags, "-i", 1)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise CheckError(done.stderr.strip().rpartition("\n")[2])
    return done.stderr.count("compiling "), time.perf_counter() - start


def _memory_cell(results: Any) -> str:
    gaps = [
        (abs(r["memory"] - r["weights_bytes"] / 1e6), r["memory"]) for r in results["profile_data"]
    ]
    is_met = all(gap <= max(1, 0.02 * memory) for gap, memory in gaps)
    return against(f"{max(gaps)[0]:.2f} MB", is_met)


def _seconds(runs: Sequence[Callable[[], object]]) -> list[float]:
    """The median of each, in turns."""
    taken: list[list[float]] = [[] for _ in runs]
    for _ in range(25):
        for run, own in zip(runs, taken, strict=True):
            start = time.perf_counter()
            run()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[3:]) for own in taken]


def _beside_the_model(source: str, stages: Path, layers: Path, packages: Path) -> dict[str, float]:
    """In a process of its own, on one thread."""
    sys.path.append(str(PROGRAM.parents[1] / "share/shardprof/python"))
    from shardprof_export import outputs, sources  # noqa: PLC0415
    from shardprof_export.aoti import compiler, layer_file  # noqa: PLC0415
    from shardprof_export.options import Options  # noqa: PLC0415

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    presets = (PROGRAM.parents[1] / "share/shardprof/configs/models").glob("*.yml")
    own = [p for p in presets if source in [(one := read_yaml(p))["name"], *one.get("aliases", ())]]
    model = sources.load_preset(own[0], Options()) if own else sources.load(source, Options())
    model.module.eval()
    emitted = [torch._inductor.aoti_load_package(str(p)) for p in sorted(stages.glob("*.pt2"))]
    binding: Any = torch._C
    files = [layer_file.LayerFile(path) for path in sorted(layers.glob("*.pt2"))]
    loaded = [
        (
            binding._aoti.AOTIModelPackageLoader(str(packages / file.graph), "model", True, 1, -1),
            compiler.weights_of(file),
        )
        for file in files
    ]

    def by_stages(*values: Any) -> Any:
        for stage in emitted:
            result = stage(*values)
            values = result if isinstance(result, tuple) else (result,)
        return values

    def by_layers(*inputs: Any) -> Any:
        values = list(inputs)
        for file, (loader, weights) in zip(files, loaded, strict=True):
            values = layer_file.passing_on(loader.run([*values, *weights]), values, file.passed)
        return values

    given = model.examples(_CHECKED_BATCH, 1)
    expected = [tensor for _, tensor in outputs.leaves(outputs.plain(model.run(*given)))]
    pairs = (p for run in (by_stages, by_layers) for p in zip(run(*given), expected, strict=True))
    difference = max(float((ours - theirs).abs().max()) for ours, theirs in pairs)
    model.module.compile(dynamic=False)
    one = model.examples(1)
    ways = {"layers": by_layers, "stages": by_stages, "whole": model.run}
    times = _seconds([lambda run=run: run(*one) for run in ways.values()])  # type: ignore[misc]
    return {"difference": difference, **dict(zip(ways, times, strict=True))}


def _other_cells(name: str, results: Path, folder: Path) -> list[str]:
    stages, layers = folder / f"{name}-stages", folder / f"{name}-layers"
    shardprof("plan", results, "--stages", 2, "--emit", stages)
    fused = json_of("verify", results, "--emitted", stages)["layer_by_layer"]["gain"]
    shardprof("export", MODELS[name], "--runtime", "aoti", "-o", folder / "whole.pt2")
    shardprof("split", folder / "whole.pt2", "-o", layers)
    (packages,) = Path(os.environ["XDG_CACHE_HOME"]).glob("shardprof/compiled-*/layers")
    found = json.loads(
        stdout_of([sys.executable, __file__, MODELS[name], stages, layers, packages])
    )
    summed_s = sum(row["time"] for row in read_yaml(results)["profile_data"])
    return [
        against(f"{found['difference']:.0e}", found["difference"] <= _MOST_DIFFERENCE),
        f"{fused:+.1%}",
        *(f"{seconds * 1e3:.1f} ms" for seconds in (summed_s, found["whole"])),
        *(f"{found[way] / found['whole'] - 1:+.1%}" for way in ("layers", "stages")),
    ]


@mock.patch.dict(os.environ)
def report_compiling(names: Sequence[str], runs: Runs, folder: Path) -> None:
    """With a cache of its own, so that everything is compiled."""
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(folder / "compiling-cache")
    print_heading(
        ["Model", "Compilations", "Export and compile", "Again", "Memory: worst layer", *COLUMNS]
    )
    last = {}
    for name in names:
        flags = ("-m", MODELS[name], "-b", 1, *_COMPILED)
        results = last[name] = folder / f"{name}-compiled.yml"
        (count, seconds), (again, _) = (_count_compilations(results, *flags) for _ in range(2))
        tally = Tally("bottleneck_s", 0.05)
        for _ in runs.until_settled([tally]):
            profile(results, *flags)
            tally.verdicts.append(json_of("verify", results, "--stages", 2))
        memory = _memory_cell(read_yaml(results))
        print_row(
            [
                name,
                str(count),
                f"{seconds:.0f} s",
                against(str(again), not again),
                memory,
                *tally.cells(),
            ]
        )
    print()
    print_heading(
        [
            *("Model", "Largest difference (1e-4)", "Emitted stages gain", "Sum of the rows"),
            *("`torch.compile`", "Layers against it, in turns", "Emitted stages against it"),
        ]
    )
    for name, results in last.items():
        print_row([name, *_other_cells(name, results, folder)])


def report_compiled_generation(runs: int, folder: Path) -> None:
    import transformers  # noqa: PLC0415 (it takes seconds)

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    results = folder / "generation-compiled.yml"
    tallies = [Tally("ttft_s", 0.05), Tally("tpot_s", 0.05)]
    for _ in range(runs):
        profile(results, "-m", DECODER, "-p", 128, "-n", 32, *_COMPILED)
        verdict = json_of("verify", results, "--stages", 2, "-p", 100, "-n", 16, "--users", 4)
        for prompt, tokens in zip(verdict["prompt"], verdict["tokens"], strict=True):
            with torch.no_grad():
                logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            if logits.argmax(-1).tolist() != tokens:
                raise CheckError("the compiled stages give other tokens than transformers")
        for tally in tallies:
            tally.verdicts.append(verdict)
    print_heading(["Time", *COLUMNS])
    for name, tally in zip(("First token", "Per token"), tallies, strict=True):
        print_row([name, *tally.cells()])


if __name__ == "__main__":
    print(json.dumps(_beside_the_model(sys.argv[1], *map(Path, sys.argv[2:]))))
