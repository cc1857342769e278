#pragma once

#include <c10/core/Device.h>

#include <functional>

#include "common/insight.hpp"

namespace shardprof {

/// Runs a step that is to be recorded.
using Record = std::function<void(const std::function<void()>&)>;

/// Runs `passes` under LibTorch's profiler, and returns what that saw in the recorded step of
/// median length: in order, without the calls of TorchScript's own functions, and each event with
/// the module of the last mark before it.
std::vector<OpEvent> record_operators(c10::Device device,
                                      const std::function<void(const Record&)>& passes);

}  // namespace shardprof
