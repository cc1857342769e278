// What runs under mpirun. Every rank calls one of the functions, with a console for messages about
// its own host. Each returns the exit status, or throws. Only shardprof-fleet has them.
#pragma once

#include "orchestrator/fleet/binding.hpp"
#include "orchestrator/pipeline/verify.hpp"
#include "orchestrator/profile/profile.hpp"

namespace shardprof::fleet {

/// Which ranks of one machine wait for each other before they time anything.
enum class Turns { all, on_shared_cpus, none };

struct FleetRequest {
  std::string folder;
  ProfileRequest profile;
  RankOptions rank;
  Turns turns = Turns::on_shared_cpus;
  std::string type;                          // of this rank
  std::map<std::string, std::string> types;  // by host
};

int profile_fleet(const FleetRequest& request, Console& console);

/// Rank 0 gives the verdict to `report`, which returns the status, before the others may exit.
int verify_on_fleet(const VerifyRequest& request, const RankOptions& rank,
                    const std::function<int(const Verdict&)>& report, Console& console);

}  // namespace shardprof::fleet
