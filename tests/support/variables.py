"""Keeps the variables of whoever runs the tests from changing what those see."""

import os
import re

# These say where things are, and which tests to run.
_ALWAYS = r"PATH|HOME|USER|LOGNAME|TMPDIR|CI|PYTEST_.*|SHARDPROF_(PROGRAM|KILLS|REAL_PLANS)"
# `make sanitize` sets these.
_ALWAYS += r"|[AL]SAN_OPTIONS|OMPI_MCA_patcher"
_NETWORK = r"(?i:.*_proxy)|SSL_CERT_.*|.*_CA_BUNDLE|XDG_CACHE_HOME"
_LIBRARIES = r"LD_LIBRARY_PATH|CUDA_(HOME|PATH|VISIBLE_DEVICES)"
# What the tests with each mark need to reach the world outside.
_BY_MARK = {
    "hub": rf"{_NETWORK}|HF_.*",
    "gpu": _LIBRARIES,
    "wheel": rf"{_NETWORK}|{_LIBRARIES}|PIP_.*",
}
# Inductor then takes the CPU's word for its instructions, and leaves its glue code unoptimised.
_QUICK_COMPILING = {"TORCHINDUCTOR_VEC_ISA_OK": "1", "AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL": "O0"}
_GIVEN = dict(os.environ)


def _given(pattern):
    return {name: value for name, value in _GIVEN.items() if re.fullmatch(pattern, name)}


def clear():
    os.environ.clear()
    os.environ.update(_given(_ALWAYS), LANG="C.UTF-8", PYTHONNOUSERSITE="1", **_QUICK_COMPILING)


def restore_for(marks):
    """`marks` is the expression that `pytest -m` is given."""
    for mark, pattern in _BY_MARK.items():
        if f"not {mark}" not in marks:
            os.environ.update(_given(pattern))
