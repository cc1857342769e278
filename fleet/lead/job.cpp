#include "fleet/lead/job.hpp"

#include <fmt/format.h>

#include "fleet/rank/follower.hpp"
#include "orchestrator/cli/program.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/system/launcher.hpp"

namespace shardprof::fleet {

int run_job(Member& member, double timeout_s, const std::function<int(Leader&, Console&)>& lead) {
  const World world;
  catch_signals();  // again, as some of MPI's transports take signals for themselves
  if (world.size() == 1 && find_launcher().ranks > 1) {
    throw UsageError(fmt::format(
        "{} ranks were started, but this one is alone; use the mpirun of {}, or srun --mpi=pmix",
        find_launcher().ranks, mpi_version()));
  }
  if (world.rank() > 0) return follow(world, member);

  Console console;
  Leader leader(world, member, timeout_s);
  const int status = exit_status_of(
      [&] {
        leader.meet();
        return lead(leader, console);
      },
      console);
  leader.dismiss(status);
  return status;
}

}  // namespace shardprof::fleet
