"""The folders' dependencies point one way, and each library stays where it belongs."""

import graphlib
import re

import pytest

from support.product import ROOT

MAY_USE = {
    "common": {"common"},
    "worker": {"common", "worker"},
    "orchestrator": {"common", "orchestrator"},
}
SOURCES = {
    path.relative_to(ROOT): path.read_text()
    for top in MAY_USE
    for path in (ROOT / top).rglob("*.?pp")
}
AOTI = "worker/runtimes/aoti/"
TORCHSCRIPT = "worker/runtimes/torchscript/"


def includes(text):
    return re.findall(r'#include "(.+)"', text)


def test_each_program_uses_only_what_lies_below_it():
    for path, text in SOURCES.items():
        assert {name.split("/")[0] for name in includes(text)} <= MAY_USE[path.parts[0]], path


def test_no_folders_depend_on_each_other():
    folders = graphlib.TopologicalSorter()
    for path, text in SOURCES.items():
        used = {name.rpartition("/")[0] for name in includes(text)}
        folders.add(str(path.parent), *(used - {str(path.parent)}))
    order = list(folders.static_order())  # raises if there is a cycle
    assert order[0] == "common"


@pytest.mark.parametrize(
    ("header", "homes"),
    [
        ("<(torch|ATen|c10)/", ("worker/",)),
        # Tensors cross between processes in LibTorch's pickle format, whatever the runtime.
        ("<torch/csrc/jit/(?!serialization/(un)?pickle)", (TORCHSCRIPT,)),
        (f'"{TORCHSCRIPT}', (TORCHSCRIPT, "worker/server.cpp")),
        ("<torch/csrc/inductor/", (AOTI,)),
        (f'"{AOTI}', (AOTI, "worker/runtimes/eager/", "worker/server.cpp")),
        ("<mpi.h>", ("orchestrator/fleet/world.cpp",)),
        ('"orchestrator/fleet/', ("orchestrator/fleet/", "orchestrator/cli/")),
        ("<CLI/", ("orchestrator/cli/",)),
        ("<yaml(-cpp/|.h)", ("orchestrator/base/",)),
    ],
)
def test_a_library_is_used_only_where_it_belongs(header, homes):
    users = [str(path) for path, text in SOURCES.items() if re.search(f"#include {header}", text)]
    assert users
    assert [user for user in users if not user.startswith(homes)] == []


def test_nothing_is_compiled_against_llama_cpp():
    assert [path for path, text in SOURCES.items() if re.search("#include <(llama|gg)", text)] == []


def test_the_workloads_stay_in_their_folder():
    """Other code knows only `Pipeline`. The cost model and the searches work on a `Problem`."""
    own = r"(Generation|Training|LlamaCpp|Forward)Pipeline|workloads/(training|generation)"
    fields = r"(problem|real|as_run)_?(\.|->)(step|token_bytes|tied)\b"
    homes = {
        own: ("plan/workloads/", "report/drawn_plan.hpp"),
        fields: (
            "plan/workloads/",
            "plan/cost_model.",
            "plan/scenario.cpp",
            "plan/search/step_search.",
            "plan/search/interleaved_search.",
            "plan/formats/training_layout.",
        ),
    }
    for pattern, folders in homes.items():
        users = [str(path) for path, text in SOURCES.items() if re.search(pattern, text)]
        assert users
        allowed = tuple(f"orchestrator/{folder}" for folder in folders)
        assert [user for user in users if not user.startswith(allowed)] == []


def test_pipeedge_appears_only_where_its_files_are_named_read_or_written():
    users = {str(path) for path, text in SOURCES.items() if "pipeedge" in text.lower()}
    homes = ("cli/", "plan/formats/", "results/results_file.", "fleet/folder.")
    allowed = (*(f"orchestrator/{home}" for home in homes), "worker/runtimes/runtime.cpp")
    assert users
    assert [user for user in users if not user.startswith(allowed)] == []


def test_the_simulator_knows_only_actions():
    for path, text in SOURCES.items():
        if path.stem == "simulate":
            assert set(includes(text)) <= {"common/schedule.hpp", "orchestrator/plan/simulate.hpp"}


def test_a_header_has_a_user_beside_its_own_source():
    used = {
        name
        for path, text in SOURCES.items()
        for name in includes(text)
        if name != str(path.with_suffix(".hpp"))
    }
    assert {str(path) for path in SOURCES if path.suffix == ".hpp"} - used == set()
