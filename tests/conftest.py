"""Fixtures for tests that run the real binaries."""

# ruff: noqa: E402
from support import variables

variables.clear()  # PyTorch and its libraries read theirs as they are imported.

import os
import tempfile
from pathlib import Path

import pytest
import torch

from support import warm_python
from support.product import PROBE_LIBRARY, ROOT, Product
from support.ranks import Ranks

OFFLINE = {"HF_HUB_OFFLINE": "1"}


def pytest_configure(config):
    variables.restore_for(config.option.markexpr)


@pytest.fixture(scope="session")
def quick_python():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = Product(folder).env | OFFLINE
        server, program = warm_python.start(folder, env, ROOT / "python")
        with server:
            yield str(program)


@pytest.fixture
def shardprof(tmp_path, request):
    """The program, run in an empty folder with a cache of its own."""
    product = Product(tmp_path)
    is_built_here = "SHARDPROF_PROGRAM" not in os.environ
    if is_built_here and not any(map(request.node.get_closest_marker, ("own_python", "hub"))):
        product.env.update(OFFLINE, SHARDPROF_PYTHON=request.getfixturevalue("quick_python"))
    yield product
    product.end_started()


@pytest.fixture
def probed(shardprof):
    """The same, with the probe operators loaded here and in its workers."""
    torch.ops.load_library(PROBE_LIBRARY)
    shardprof.profile_flags = ["--load-library", PROBE_LIBRARY]
    return shardprof


@pytest.fixture
def ranks(probed):
    """The same again, on several hosts."""
    return Ranks(probed)
