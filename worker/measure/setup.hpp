// LibTorch's process-wide state.
#pragma once

#include <functional>

#include "common/messages.hpp"

namespace shardprof {

// `prime` primes every runtime.

void set_up_process(const msg::Setup& request, const std::function<void()>& prime);

msg::RuntimeInfo describe_runtime(const msg::DescribeRuntime& request,
                                  const std::function<void()>& prime);

}  // namespace shardprof
