"""Compiles for this machine, as the orchestrator asks. It reports as the exporter does."""

import argparse
import sys
from pathlib import Path

from shardprof_export import cli, openmp
from shardprof_export.errors import ExportError, require


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m shardprof_export.aoti", description=__doc__)
    add = parser.add_argument
    add("layers", nargs="+", type=Path)
    add("--device", required=True)
    add("--target", required=True, help="the worker's description of this machine")
    add("--packages", type=Path, help="the cache's folder for that target")
    add("--embed", action="store_true", help="give each layer's file its package")
    add("--stage", type=Path, help="compile the layers together into this file")
    add("--stage-name", default="the stage")
    add("--shared", action="append", default=[], help="a weight that several layers hold")
    return parser.parse_args()


def _run(args: argparse.Namespace) -> None:
    openmp.unregister()
    require("numpy", "torch")
    from shardprof_export.aoti import compiler, layer_file, stages  # noqa: PLC0415

    layers = []
    for path in args.layers:
        try:
            layers.append(layer_file.LayerFile(path))
        except KeyError as error:
            raise ExportError(
                f"{path.name} was compiled by other means and has no graph, so it cannot be joined "
                "with other layers; deploy the packages as they are"
            ) from error
    needed = [one for one in layers if args.stage or not (args.packages / one.graph).exists()]
    if needed:
        compiler.check_version(args.target, needed[0].label)
    if args.stage:
        metadata = {"shardprof_target": args.target}
        stages.compile_stage(
            layers, args.shared, args.device, args.stage, args.stage_name, metadata
        )
        return
    compiler.compile_layers(layers, args.device, args.packages)
    for layer in layers if args.embed else ():
        layer.add_package(args.packages / layer.graph, args.target)


sys.exit(cli.reporting(_parse, _run))
