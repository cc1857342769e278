#pragma once

#include "fleet/lead/leader.hpp"

namespace shardprof::fleet {

/// Joins the MPI job. Rank 0 runs `lead`, with the hosts met, and the others follow. Returns the
/// exit status.
int run_job(Member& member, double timeout_s, const std::function<int(Leader&, Console&)>& lead);

}  // namespace shardprof::fleet
