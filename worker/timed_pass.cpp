#include "worker/timed_pass.hpp"

#include <c10/core/GradMode.h>

namespace shardprof {

std::unique_ptr<Shard> load_onto(Device& device, const std::vector<msg::LayerFile>& files) {
  const c10::NoGradGuard no_autograd;
  std::unique_ptr<Shard> shard = load_shard(files);
  shard->move_to(device.id());
  device.synchronize();
  return shard;
}

PassResult timed_pass(Shard& shard, Device& device, const c10::IValue& input, const Clock& now) {
  const c10::NoGradGuard no_autograd;
  std::chrono::steady_clock::duration total{};
  const auto timed = [&](double& seconds, const auto& step) {
    const auto start = now();
    c10::IValue value = step();
    device.synchronize();
    const auto taken = now() - start;
    total += taken;
    seconds = std::chrono::duration<double>(taken).count();
    return value;
  };
  PassResult result;
  PassParts parts;
  device.synchronize();
  const c10::IValue there = timed(parts.copy_in_s, [&] { return device.copy_in(input); });
  device.reset_peak();
  result.bytes_before = device.memory().allocated;
  const c10::IValue output = timed(parts.compute_s, [&] { return shard.forward(there); });
  result.memory = device.memory();
  result.output = timed(parts.copy_out_s, [&] { return device.copy_out(output); });
  result.time = device.id().is_cpu()
                    ? PassTime{parts.compute_s}
                    : PassTime{std::chrono::duration<double>(total).count(), parts};
  return result;
}

}  // namespace shardprof
