"""The folders' dependencies point one way."""

import graphlib
import re

from support.product import ROOT

MAY_USE = {
    "common": {"common"},
    "worker": {"common", "worker"},
    "orchestrator": {"common", "orchestrator"},
    "fleet": {"common", "orchestrator", "fleet"},
}
SOURCES = {
    path.relative_to(ROOT): path.read_text()
    for top in MAY_USE
    for path in (ROOT / top).rglob("*.?pp")
}


def includes(text):
    return re.findall(r'#include "(.+)"', text)


def test_each_program_uses_only_what_lies_below_it():
    for path, text in SOURCES.items():
        assert {name.split("/")[0] for name in includes(text)} <= MAY_USE[path.parts[0]], path
        assert path.parts[0] == "worker" or not re.search("#include <(torch|ATen|c10)/", text), path
    assert [str(path) for path, text in SOURCES.items() if "<mpi.h>" in text] == [
        "fleet/net/world.cpp"
    ]


def test_no_folders_of_the_orchestrator_or_the_fleet_depend_on_each_other():
    folders = graphlib.TopologicalSorter()
    for path, text in SOURCES.items():
        if path.parts[0] != "worker":
            used = {name.rpartition("/")[0] for name in includes(text)}
            folders.add(str(path.parent), *(used - {str(path.parent)}))
    order = list(folders.static_order())  # raises if there is a cycle
    assert order[0] == "common"
