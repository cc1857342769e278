"""Measures how well shardprof's figures add up, how fast it gets them, and how good its plans are.

Prints Markdown tables, with a mark on each figure that misses its target. Run nothing else
meanwhile.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

from accuracy import MODELS, report_models, report_short_layers
from explaining import report_explaining
from fleet import report_fleet
from gate import report_gate
from generation import report_generation
from gpu import report_gpu
from harness import PROGRAM, CheckError
from large_models import report_distinct, report_large_shapes
from llama_cpp import report_llama_cpp, report_llama_cpp_plans
from planning import report_pipelines, report_planner
from speed import report_speed
from waiting import report_waiting

_PARTS = (
    "accuracy",
    "short",
    "speed",
    "planner",
    "pipelines",
    "generation",
    "large",
    "distinct",
    "llama",
    "servers",
    "fleet",
    "explaining",
    "gate",
    "waiting",
)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(*_PARTS, "gpu"), default=_PARTS)
    parser.add_argument("--runs", type=int, default=3, help="of each measurement (3)")
    parser.add_argument(
        "--peer",
        metavar="COMMAND",
        help="another profiler's sweep of ViT-B with one warm-up and one timed pass; "
        "{batch} and {output} in it are filled in",
    )
    parser.add_argument("--keep", metavar="DIR", type=Path, help="where to leave the results files")
    accuracy = parser.add_argument_group("accuracy, pipelines and fleet")
    accuracy.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    accuracy.add_argument("-b", "--batch-size", default="1", help="(1)")
    accuracy.add_argument("-d", "--device", default="cpu", help="(cpu)")
    options = parser.parse_args()
    if options.runs < 2:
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
        parts = {
            "accuracy": lambda: report_models(options.models, options.runs, flags, folder),
            "short": lambda: report_short_layers(options.runs, folder),
            "speed": lambda: report_speed(options.runs, options.peer, folder),
            "planner": lambda: report_planner(options.runs, folder),
            "pipelines": lambda: report_pipelines(options.models, options.runs, flags, folder),
            "generation": lambda: report_generation(options.runs, folder),
            "large": lambda: report_large_shapes(folder),
            "distinct": lambda: report_distinct(options.runs, folder),
            "llama": lambda: report_llama_cpp(options.runs, folder),
            "servers": lambda: report_llama_cpp_plans(options.runs, folder),
            "fleet": lambda: report_fleet(options.runs, flags, folder),
            "explaining": lambda: report_explaining(options.runs, folder),
            "gate": lambda: report_gate(options.runs, folder),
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
