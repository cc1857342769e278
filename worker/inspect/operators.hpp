#pragma once

#include <c10/core/Device.h>

#include <functional>

#include "common/insight.hpp"

namespace shardprof {

/// What LibTorch's profiler sees while `pass` runs, in order, without the calls of TorchScript's
/// own functions. Each event has the module of the last mark before it.
std::vector<OpEvent> record_operators(c10::Device device, const std::function<void()>& pass);

}  // namespace shardprof
