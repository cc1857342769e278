"""The Python package keeps its files in the test's folder."""

import tempfile

import pytest


@pytest.fixture(autouse=True)
def _own_folders(shardprof, monkeypatch):
    for name in ("HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, shardprof.env[name])
    monkeypatch.setattr(tempfile, "tempdir", str(shardprof.folder))
    monkeypatch.chdir(shardprof.folder)
