"""`doctor` and `--version`."""

import json
import shutil

import torch

from support.product import MOCK_LIBRARY, PROGRAM, ROOT, read_yaml, warning

LIBTORCH = "LibTorch " + torch.__version__.split("+")[0]


def checks_of(finished):
    return {
        one["check"]: (one["status"], one["found"]) for one in json.loads(finished.stdout)["checks"]
    }


def test_the_version_is_the_packages_and_names_libtorchs(shardprof):
    ours = read_yaml(ROOT / "packaging/recipe.yaml")["package"]["version"]
    assert shardprof.run("--version").stdout.splitlines() == [f"shardprof {ours}", LIBTORCH]


def test_a_whole_installation_passes_and_nothing_is_left_behind(shardprof):
    checks = checks_of(shardprof.run("doctor", "--format", "json"))
    assert {checks[name][0] for name in ("worker", "cpu", "exporter", "cache", "fleet")} == {"ok"}
    assert LIBTORCH in checks["worker"][1]
    assert "transformers 5" in checks["exporter"][1]
    assert "Open MPI" in checks["fleet"][1]
    assert "noise" in checks
    assert not list(shardprof.folder.glob("cache/shardprof/*"))


def test_a_device_that_is_asked_for_must_work_but_python_need_not(shardprof):
    shardprof.env.update(
        SHARDPROF_PYTHON="/no/python", MOCK_FOLDER=str(shardprof.folder), MOCK_BYTES=str(10**9)
    )
    flags = ["doctor", "--format", "json", "-d"]
    checks = checks_of(shardprof.run(*flags, "mock", "--load-library", MOCK_LIBRARY))
    assert checks["mock"][0] == "ok"
    assert "of 1.00 GB free" in checks["mock"][1]
    assert checks["exporter"][0] == "warning"
    assert "SHARDPROF_PYTHON" in checks["exporter"][1]
    assert checks_of(shardprof.run(*flags, "cuda:9", status=1))["cuda:9"][0] == "failed"


def test_a_cache_that_cannot_be_used_is_a_warning(shardprof):
    (shardprof.folder / "cache").write_text("a file")
    shardprof.env["SHARDPROF_PYTHON"] = "/no/python"  # trying the exporter takes seconds
    status, found = checks_of(shardprof.run("doctor", "--format", "json"))["cache"]
    assert status == "warning"
    assert "Not a directory" in found


def test_a_missing_worker_fails(shardprof):
    alone = shutil.copy(PROGRAM, shardprof.folder)
    finished = shardprof.finish(shardprof.start_command([alone, "doctor", "--format", "json"]), 1)
    assert checks_of(finished)["worker"][0] == "failed"
    finished = shardprof.finish(shardprof.start_command([alone, "--version"]))
    assert warning(finished, "shardprof-worker")
