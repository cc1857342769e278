"""Fixtures for tests that run the real binaries."""

# ruff: noqa: E402
from support import variables

variables.clear()  # PyTorch and its libraries read theirs as they are imported.

import pytest
import torch

from support.product import PROBE_LIBRARY, Product
from support.ranks import Ranks


def pytest_configure(config):
    variables.restore_for(config.option.markexpr)


@pytest.fixture
def shardprof(tmp_path):
    """The program, run in an empty folder with a cache of its own."""
    product = Product(tmp_path)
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
