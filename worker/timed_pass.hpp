#pragma once

#include <chrono>

#include "worker/device.hpp"
#include "worker/shard.hpp"

namespace shardprof {

struct PassResult {
  c10::IValue output;  // on the CPU
  std::chrono::duration<double> time{};
};

/// One forward pass without autograd, timed from the input on the CPU to the output on the CPU.
PassResult timed_pass(Shard& shard, Device& device, const c10::IValue& input);

}  // namespace shardprof
