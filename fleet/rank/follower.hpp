#pragma once

#include "fleet/rank/member.hpp"

namespace shardprof::fleet {

/// The life of every rank but 0: answers requests until it is told to leave. Returns the exit
/// status.
int follow(const World& world, Member& member);

}  // namespace shardprof::fleet
