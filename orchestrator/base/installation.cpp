#include "orchestrator/base/installation.hpp"

#include "common/error.hpp"
#include "common/limits.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {
namespace {

fs::path program_folder() { return own_program().parent_path(); }

fs::path share_folder() {
  fs::path folder = program_folder().parent_path() / "share" / "shardprof";
  if (!fs::exists(folder)) {
    throw Error("exporting needs the folder " + folder.string() +
                "; copy it along with the programs");
  }
  return folder;
}

/// Of the first that is set to a number from `least` on, else `least`.
int count_in(std::initializer_list<const char*> names, int least) {
  for (const char* name : names) {
    const std::int64_t count = parse_integer(variable(name)).value_or(-1);
    if (count >= least && count <= limits::hosts) return static_cast<int>(count);
  }
  return least;
}

}  // namespace

std::string version() { return SHARDPROF_VERSION; }

fs::path own_program() { return fs::read_symlink("/proc/self/exe"); }

fs::path worker_program() { return program_folder() / "shardprof-worker"; }

fs::path fleet_program() { return program_folder() / "shardprof-fleet"; }

fs::path llama_worker_library() { return program_folder() / "libshardprof-llama.so"; }

fs::path own_llama_cpp_folder() {
  const fs::path installed = program_folder().parent_path() / "libexec" / "shardprof";
  const fs::path toolchain = SHARDPROF_ENVIRONMENT;
  return (fs::exists(installed) || toolchain.empty() ? installed : toolchain) / "llama-cpp" / "bin";
}

fs::path presets_folder() { return share_folder() / "configs" / "models"; }

fs::path exporter_folder() { return share_folder() / "python"; }

std::string python_program() {
  if (std::string chosen = variable("SHARDPROF_PYTHON"); !chosen.empty()) return chosen;
  const fs::path prefix = program_folder().parent_path();
  for (const fs::path& environment : {prefix / "libexec" / "shardprof", prefix}) {
    const fs::path python = environment / "bin" / "python3";
    if (fs::exists(environment / "conda-meta") && fs::exists(python)) return python;
  }
  return fs::exists(SHARDPROF_PYTHON) ? SHARDPROF_PYTHON : "python3";
}

Launcher find_launcher() {
  // The variables are those of Open MPI, MVAPICH, MPICH and Intel MPI, Cray's PALS, Flux and Slurm.
  // Slurm's come last, since any other launcher that runs in its job inherits them. SLURM_NTASKS
  // would not do: a batch script has it too, and is only one process.
  return {
      .is_mpirun = !variable("OMPI_COMM_WORLD_SIZE").empty(),
      .rank = count_in({"OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PALS_RANKID",
                        "FLUX_TASK_RANK", "SLURM_PROCID"},
                       0),
      .ranks = count_in({"OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "FLUX_JOB_SIZE",
                         "SLURM_STEP_NUM_TASKS"},
                        1),
      .local_rank = count_in({"OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK",
                              "MVP_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID",
                              "PMI_LOCAL_RANK", "FLUX_TASK_LOCAL_ID", "SLURM_LOCALID"},
                             0),
      .local_ranks = count_in({"OMPI_COMM_WORLD_LOCAL_SIZE"}, 1)};
}

}  // namespace shardprof
