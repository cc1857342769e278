"""Measures how well shardprof's figures add up, how fast it gets them, and how good its plans are.

Prints Markdown tables, with a mark on each figure that misses its target. Run nothing else
meanwhile.
"""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from accuracy import MODELS, report_models, report_short_layers
from compiling import report_compiled_generation, report_compiling
from corrections import report_corrections
from default_flags import report_default_sweep, report_readme
from eager_pytorch import (
    report_eager,
    report_eager_allocator,
    report_eager_large,
    report_eager_sweeps,
)
from explaining import report_explaining
from fleet import report_fleet
from gate import report_gate
from generation import report_generation
from gpu import report_gpu
from harness import PROGRAM, CheckError
from large_models import SHAPES, report_distinct, report_large_shapes, report_light_exports
from llama_cpp import report_llama_cpp
from llama_placement import report_llama_cpp_placement
from pipelines import MADE_UP, report_cuts, report_pipelines
from planning import report_planner
from real_servers import report_llama_server, report_vllm
from serving import report_serving_speed, report_tensor_ranks
from speed import report_speed
from tally import LEAST_RUNS, Runs
from training import report_pipelining, report_training, report_training_planner
from tuning import report_tuning
from waiting import report_waiting

_PARTS = (
    "accuracy",
    "short",
    "speed",
    "readme",
    "readme-float32",
    "default",
    "planner",
    "pipelines",
    "cuts",
    "corrections",
    "generation",
    "eager",
    "eager-sweeps",
    "eager-allocator",
    "eager-large",
    "tensor-ranks",
    "serving-speed",
    "llama-server",
    "vllm",
    "training",
    "pipelining",
    "training-planner",
    "large",
    "distinct",
    "exports",
    "llama",
    "experts",
    "tune",
    "fleet",
    "compiling",
    "compiled-generation",
    "explaining",
    "gate",
    "waiting",
)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(*_PARTS, "gpu"), default=_PARTS)
    parser.add_argument(
        "--runs", type=int, help=f"of each measurement (3, or {LEAST_RUNS} for plans)"
    )
    parser.add_argument(
        "--most-runs", type=int, default=20, help="of plans, while their error is unsure (20)"
    )
    parser.add_argument(
        "--peer",
        metavar="COMMAND",
        help="another profiler's sweep of ViT-B with one warm-up and one timed pass; "
        "{batch} and {output} in it are filled in",
    )
    parser.add_argument(
        "--other", metavar="PROGRAM", type=Path, help="another build, to compare with"
    )
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="for the part large"
    )
    parser.add_argument("--vllm", metavar="PROGRAM", type=Path, help="for the part vllm")
    parser.add_argument("--keep", metavar="DIR", type=Path, help="where to leave the results files")
    accuracy = parser.add_argument_group("accuracy, pipelines and fleet")
    names = [*MODELS, *MADE_UP]
    accuracy.add_argument("--models", nargs="+", choices=names, default=names)
    accuracy.add_argument("-b", "--batch-size", default="1", help="(1)")
    accuracy.add_argument("-d", "--device", default="cpu", help="(cpu)")
    options = parser.parse_args()
    if options.runs is not None and options.runs < 2:
        parser.error("--runs must be 2 or more, since runs are compared with each other")
    if not PROGRAM.is_file():
        parser.error(f"{PROGRAM} is not built; run `make`")
    return options


def main() -> int:
    options = _parse()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix="shardprof-bench-") as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        flags = ["-b", options.batch_size, "-d", options.device]
        runs, plan_runs = options.runs or 3, Runs(options.runs or LEAST_RUNS, options.most_runs)
        pretrained = [name for name in options.models if name in MODELS]
        parts: dict[str, Callable[[], object]] = {
            "accuracy": lambda: report_models(pretrained, runs, flags, folder),
            "short": lambda: report_short_layers(runs, folder),
            "speed": lambda: report_speed(runs, options.peer, folder),
            "readme": lambda: report_readme(options.runs or 10, [], folder),
            "readme-float32": lambda: report_readme(
                options.runs or 10, ["--dtype", "float32"], folder
            ),
            "default": lambda: report_default_sweep(runs, options.other, folder),
            "planner": lambda: report_planner(runs, folder),
            "pipelines": lambda: report_pipelines(options.models, plan_runs, flags, folder),
            "cuts": lambda: report_cuts(plan_runs.least, folder),
            "corrections": lambda: report_corrections(plan_runs.least, options.other, folder),
            "generation": lambda: report_generation(plan_runs, folder),
            "eager": lambda: report_eager(plan_runs.least, folder),
            "eager-sweeps": lambda: report_eager_sweeps(runs, folder),
            "eager-allocator": lambda: report_eager_allocator(runs, folder),
            "eager-large": lambda: report_eager_large(folder),
            "tensor-ranks": lambda: report_tensor_ranks(runs, folder),
            "serving-speed": lambda: report_serving_speed(runs, folder),
            "llama-server": lambda: report_llama_server(folder),
            "vllm": lambda: report_vllm(options.vllm, folder),
            "training": lambda: report_training(pretrained, runs, folder),
            "pipelining": lambda: report_pipelining(runs, folder),
            "training-planner": lambda: report_training_planner(runs, folder),
            "large": lambda: report_large_shapes(options.shapes, options.other, folder),
            "distinct": lambda: report_distinct(options.runs or 15, folder),
            "exports": lambda: report_light_exports(runs, folder),
            "llama": lambda: report_llama_cpp(runs, folder),
            "experts": lambda: report_llama_cpp_placement(runs, folder),
            "tune": lambda: report_tuning(runs, folder),
            "fleet": lambda: report_fleet(plan_runs, flags, folder),
            "compiling": lambda: report_compiling(pretrained, plan_runs, folder),
            "compiled-generation": lambda: report_compiled_generation(runs, folder),
            "explaining": lambda: report_explaining(runs, folder),
            "gate": lambda: report_gate(runs, folder),
            "waiting": lambda: report_waiting(folder),
            "gpu": lambda: report_gpu(folder),
        }
        try:
            for part in options.only:
                parts[part]()
                print()
        except (CheckError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
