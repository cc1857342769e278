#include "worker/timed_pass.hpp"

#include <c10/core/GradMode.h>

namespace shardprof {

PassResult timed_pass(Shard& shard, Device& device, const c10::IValue& input) {
  const c10::NoGradGuard no_autograd;
  device.synchronize();
  const auto start = std::chrono::steady_clock::now();
  c10::IValue output = device.copy_out(shard.forward(device.copy_in(input)));
  device.synchronize();
  return {std::move(output), std::chrono::steady_clock::now() - start};
}

}  // namespace shardprof
