"""The Python package keeps its files in the test's folder."""

import tempfile

import pytest


@pytest.fixture(autouse=True)
def _own_folders(shardprof, monkeypatch):
    for name in {"HF_HOME", "HF_HUB_OFFLINE", "XDG_CACHE_HOME", "SHARDPROF_PYTHON"} & {
        *shardprof.env
    }:
        monkeypatch.setenv(name, shardprof.env[name])
    monkeypatch.setattr(tempfile, "tempdir", str(shardprof.folder))
    monkeypatch.chdir(shardprof.folder)
