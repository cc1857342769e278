// The part of its host that a rank has.
#pragma once

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/fleet/protocol.hpp"

namespace shardprof::fleet {

/// What one rank of `fleet` or `verify` is told about itself.
struct RankOptions {
  std::string host;
  std::string machine;
  bool keep_binding = false;
};

/// An equal run of whole cores for each of a host's ranks; one core each, in turn, if they are too
/// few.
Cpus share_of(const std::vector<Cpus>& cores, int local_rank, int local_ranks);

/// Moves this process to the CPUs that were asked for, or else off the binding that mpirun has
/// given it, and says who it is. It must come before any worker starts, as they inherit the CPUs.
rpc::Introduction bind_rank(const RankOptions& options, const std::optional<Cpus>& asked,
                            Console& console);

/// Where a device such as "cuda" has no number, the ranks of a host get one each, in turn.
std::string own_device(const std::string& device, Spawner& spawner);

}  // namespace shardprof::fleet
