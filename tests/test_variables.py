"""What the tests see of the variables of whoever runs them."""

import json
import os
import subprocess
import sys

import pytest

from support.product import ROOT

GIVEN = {
    "OPENBLAS_CORETYPE": "Haswell",
    "SLURM_LOCALID": "1",
    "SHARDPROF_PYTHON": "another",
    "VIRTUAL_ENV": "another",
    "SHARDPROF_KILLS": "3",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "2",
}


@pytest.mark.parametrize(
    ("marks", "needed"),
    [
        ("not hub and not gpu and not wheel", set()),
        ("not hub and gpu", {"CUDA_VISIBLE_DEVICES"}),
        ("hub and not gpu and not wheel", {"HF_HUB_OFFLINE"}),
    ],
)
def test_only_those_that_the_chosen_tests_need_are_left(marks, needed):
    code = (
        "import json, os; from support import variables; variables.clear(); "
        f"variables.restore_for({marks!r}); print(json.dumps([*os.environ]))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT / "tests", env=os.environ | GIVEN
    )
    assert GIVEN.keys() & json.loads(printed) == {"SHARDPROF_KILLS", *needed}
