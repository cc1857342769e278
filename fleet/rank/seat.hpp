// The part of its host that a rank has.
#pragma once

#include "fleet/net/letters.hpp"
#include "orchestrator/commands/commands.hpp"

namespace shardprof::fleet {

/// An equal run of whole cores for each of a host's ranks; one core each, in turn, if they are too
/// few.
Cpus share_of(const std::vector<Cpus>& cores, int local_rank, int local_ranks);

/// Moves this process to the CPUs that were asked for, or else off the binding that mpirun has
/// given it, and says who it is. It must come before any worker starts, as they inherit the CPUs.
letter::Introduction take_seat(const RankOptions& options, const std::optional<Cpus>& asked,
                               Console& console);

/// Where a device such as "cuda" has no number, the ranks of a host get one each, in turn.
std::string own_device(const std::string& device, Spawner& spawner);

std::string hostname();

}  // namespace shardprof::fleet
