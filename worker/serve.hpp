#pragma once

#include "common/channel.hpp"

namespace shardprof {

/// Primes the runtime, then answers requests until the orchestrator hangs up. A process that is
/// asked to fork returns from here in each child too, once that child's own channel closes.
void serve(Channel channel);

}  // namespace shardprof
