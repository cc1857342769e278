// Profiles of one rank's share under tensor parallelism, and of the collectives between the ranks.
#pragma once

#include "orchestrator/profile/host.hpp"

namespace shardprof {

ModelRequest share_of(ModelRequest whole, int degree);

/// Exports each degree's layers, so that one which the model does not allow is refused before
/// anything is measured.
void check_degrees(const ProfileSetup& setup, const ModelRequest& whole,
                   const std::vector<int>& degrees, std::optional<int> batch_size, Spawner& spawner,
                   Console& console);

/// Returns the size of the largest result of a collective in a profile of those layers.
std::uint64_t largest_collective_bytes(const ProfileSetup& share);

/// Measures them between this host's devices or cores. If it has too few, or the backend fails, it
/// says so and returns none.
std::vector<CollectiveTimes> time_collectives(const ProfileHost& host, int degree,
                                              std::uint64_t largest_bytes, Console& console);

}  // namespace shardprof
