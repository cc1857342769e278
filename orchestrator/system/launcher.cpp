#include "orchestrator/system/launcher.hpp"

#include "common/limits.hpp"
#include "orchestrator/io/environment.hpp"
#include "orchestrator/io/numbers.hpp"

namespace shardprof {
namespace {

/// Of the first that is set to a number from `least` on, else `least`.
int count_in(std::initializer_list<const char*> names, int least) {
  for (const char* name : names) {
    const std::int64_t count = parse_integer(variable(name)).value_or(-1);
    if (count >= least && count <= limits::hosts) return static_cast<int>(count);
  }
  return least;
}

}  // namespace

Launcher find_launcher() {
  // SLURM_NTASKS would not do: a batch script has it too, and is only one process.
  return {.is_mpirun = !variable("OMPI_COMM_WORLD_SIZE").empty(),
          .ranks = count_in({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}, 1),
          .local_rank = count_in({"OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}, 0),
          .local_ranks = count_in({"OMPI_COMM_WORLD_LOCAL_SIZE"}, 1)};
}

}  // namespace shardprof
