"""Files that a released version wrote open whole, resume and verify.

Each folder of tests/fixtures/released has `layers`, a `results.yml` that lacks the last of their
three layers, and a `fleet` folder of the hosts a and b. In v2 they are of a decoder, and
there are also results of training and of llama.cpp. Never write these again: add a folder.
"""

import os
import re
import shutil

import pytest
from torch import nn

from support.product import FIXTURES, read_yaml

RELEASES = sorted((FIXTURES / "released").iterdir())
RESULTS = [
    path
    for release in RELEASES
    for path in sorted([*release.glob("*.yml"), *release.glob("fleet/results-*.yml")])
]
FLAGS = ["--threads", 1, "-i", 3, "--warmup-passes", 1]
WORKLOADS = {"v1": ["-s", 4], "v2": ["-p", 4, "-n", 2]}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, shardprof):
    """In the product's folder, as if measured on this machine, so that more rows may join them."""
    shardprof.save_layers(nn.ReLU(), name="any")
    shardprof.profile("-M", "any", "-s", 4, "-o", "here.yml")
    here = (shardprof.folder / "here.yml").read_text()
    shutil.copytree(request.param, shardprof.folder, dirs_exist_ok=True)
    for path in shardprof.folder.rglob("results*.yml"):
        text = path.read_text()
        for key in ("cpu", "architecture", "cores"):
            line = re.compile(f"^  {key}: .*", re.MULTILINE)
            text = text.replace(line.search(text)[0], line.search(here)[0])
        path.write_text(text)
    return request.param


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_results_open_whole(shardprof, path):
    assert shardprof.json("show", path) == read_json_like(path) | {"format_version": 2}


@pytest.mark.parametrize(("name", "figure"), [("training", "step_s"), ("gguf", "tpot_s")])
def test_results_of_training_and_of_llama_cpp_are_planned(shardprof, name, figure):
    assert shardprof.json("plan", FIXTURES / f"released/v2/{name}.yml", "--stages", 1)[figure] > 0


def read_json_like(path):
    results = read_yaml(path)
    inputs = results["settings"]["inputs"]
    results["settings"]["inputs"] = {str(layer): given for layer, given in inputs.items()}
    return results


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_results_resume_and_verify(shardprof, release):
    before = read_yaml(release / "results.yml")
    shardprof.profile(*FLAGS, *(WORKLOADS[release.name] if "generation" in before else []))
    after = shardprof.results()
    assert after["profile_data"][:2] == before["profile_data"]
    assert (
        after["profile_data"][2]["name"]
        == read_yaml(release / "layers/manifest.yml")["layers"][2]["name"]
    )
    assert after["ranges"] == before["ranges"]
    assert after["settings"]["model_hash"] == before["settings"]["model_hash"]
    assert after["settings"]["labels"] == {"note": "kept"}

    flags = ["--partition", "1,2,3,3", "--microbatches", 2, "-M", "layers"]
    assert shardprof.json("verify", "results.yml", *flags)["outputs_match"]


def test_a_fleets_folder_resumes_and_verifies(ranks, release):
    folder = ranks.product.folder
    (folder / "fleet").rename(folder / "out")
    fleet = ["fleet", "-M", "layers", "-o", "out", "--type", "board", *FLAGS]
    finished = ranks.product.finish(ranks.start(*fleet, *WORKLOADS[release.name]))
    assert "is already complete" in finished.stderr
    rows = read_yaml(release / "fleet/results-board.yml")["profile_data"]
    assert list(ranks.rows("board").values()) == rows
    names = [{path.name for path in of.iterdir()} for of in (folder / "out", release / "fleet")]
    assert names[0] == names[1]

    verdict = ranks.verify("--partition", "1,1,2,3", "-M", "layers")
    assert verdict["outputs_match"]
    assert [place["host"] for place in verdict["places"]] == ["a", "b"]
