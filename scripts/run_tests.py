"""Runs pytest: most tests side by side, then those that need the machine to themselves."""

import subprocess
import sys
from pathlib import Path

from changes import ROOT, changed_files, cpp_files, with_includes

EVERYTHING = "*/test_* test_*"
# The tests of each part of the project. The first part that a path starts with counts, and a path
# in none of them gets every test.
TESTS_OF = {
    "orchestrator/doctor/": "cli/test_doctor",
    "orchestrator/tune/": "cli/test_tune",
    "orchestrator/model/gguf": "cli/test_tune",
    "python/shardprof_export/hf/gguf": "cli/test_tune",
    "orchestrator/fleet/": "cli/test_fleet*",
    "orchestrator/model/": "cli/test_cache cli/test_sources cli/test_presets cli/test_split_folder"
    " cli/test_large_models",
    "orchestrator/pipeline/": "cli/test_*verify cli/test_generation cli/test_llama_cpp_*"
    " cli/test_trial cli/test_training cli/test_saved_plans cli/test_changed_models"
    " cli/test_verify_server cli/test_tensor_ranks",
    "orchestrator/plan/formats/": "cli/test_plan* cli/test_convert api/test_*",
    "orchestrator/plan/workloads/llama": "cli/test_llama_cpp* cli/test_tune",
    "orchestrator/plan/": "cli/test_*plan* cli/test_convert cli/test_verify",
    "orchestrator/profile/": "cli/test_sweep cli/test_resume cli/test_measurement cli/test_trial"
    " cli/test_distinct cli/test_inputs cli/test_worker_faults cli/test_generation",
    "orchestrator/results/": "cli/test_resume cli/test_merge cli/test_show cli/test_plan*"
    " cli/test_released_files cli/test_untidy_files cli/test_compare",
    "orchestrator/report/": "cli/test_show cli/test_report cli/test_compare cli/test_trace"
    " cli/test_plan* cli/test_operators cli/test_verify test_docs",
    "worker/runtimes/llama_cpp/": "cli/test_llama_cpp* cli/test_tune",
    "worker/pipeline/": "cli/test_*verify cli/test_generation cli/test_training",
    "worker/runtimes/cuts/": "cli/test_split* cli/test_presets export/test_programs_to_compile",
    "worker/runtimes/torchscript/split/": "cli/test_split* cli/test_presets",
    "worker/runtimes/aoti/": "cli/test_compiling",
    "python/shardprof_export/aoti/": "export/test_programs_to_compile cli/test_compiling",
    "worker/runtimes/eager/": "cli/test_eager",
    "python/shardprof_export/eager/": "export/test_eager* export/test_real_kernels cli/test_eager"
    " export/test_shares cli/test_tensor_ranks",
    "python/shardprof_export/client.py": "cli/test_verify_server",
    "python/shardprof/": "api/test_*",
    "python/shardprof_export/decoder/": "export/test_decoders cli/test_generation",
    "python/shardprof_export/": "export/test_* cli/test_sources cli/test_presets"
    " cli/test_large_models",
    "examples/": "api/test_* test_docs",
    "README.md": "test_docs",
    "docs/": "test_docs",
    "benchmarks/gguf_models.py": "cli/test_llama_cpp* cli/test_tune",
    "benchmarks/loopback_hub.py": "cli/test_tune cli/test_large_models export/test_repositories",
    "benchmarks/tally.py": "test_benchmark_tally",
    "benchmarks/": "",
    "tests/common/": "",
    "tests/fuzz/": "",
    "tests/orchestrator/": "",
    "tests/worker/": "",
}
USUAL = "not hub and not gpu and not wheel and not slow"
NONE_SELECTED = 5


def tests_of(changed: set[Path]) -> list[Path]:
    # A header in a listed part gets that part's tests, and any other gets those of all its users.
    unlisted = {
        path for path in changed if not str(path.relative_to(ROOT)).startswith((*TESTS_OF,))
    }
    includers = {source for source in cpp_files() if unlisted & with_includes(source)}
    tests = {ROOT / "tests/test_structure.py"}
    for path in changed | includers:
        name = path.relative_to(ROOT).as_posix()
        if path.name.startswith("test_") and path.suffix == ".py":
            tests.add(path)
            continue
        patterns = next((of for part, of in TESTS_OF.items() if name.startswith(part)), EVERYTHING)
        for pattern in patterns.split():
            tests.update((ROOT / "tests").glob(f"{pattern}.py"))
    return sorted(test for test in tests if test.exists())


def main() -> int:
    changed = changed_files(__doc__)
    files = [] if changed is None else tests_of(changed)
    statuses = {
        subprocess.call(["pytest", "--durations=10", *flags, *files], cwd=ROOT)
        for flags in (
            ["-n", "logical", "--dist", "worksteal", "-m", f"{USUAL} and not alone"],
            ["-m", f"{USUAL} and alone"],
        )
    }
    return 0 if statuses - {NONE_SELECTED} == {0} else 1


if __name__ == "__main__":
    sys.exit(main())
