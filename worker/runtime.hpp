// LibTorch's process-wide state.
#pragma once

#include "common/messages.hpp"

namespace shardprof {

/// Does the set-up that LibTorch would otherwise do during the first load, and charge to that
/// layer. It starts no thread and touches no accelerator, so the process can fork afterwards.
void prime_runtime();

void set_up_runtime(const msg::Setup& request);

msg::Runtime describe_runtime(const msg::DescribeRuntime& request);

}  // namespace shardprof
