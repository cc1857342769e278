#include "worker/timed_pass.hpp"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "worker/values.hpp"

namespace shardprof {

std::unique_ptr<Shard> load_onto(Device& device, const std::vector<msg::LayerFile>& files) {
  const c10::NoGradGuard no_autograd;
  std::unique_ptr<Shard> shard = load_shard(files);
  shard->move_to(device.id());
  device.synchronize();
  device.empty_cache();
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
  result.leaves_on_host = std::ranges::any_of(tensors_in(output), [](const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.dim() > 0;
  });
  result.time = device.id().is_cpu()
                    ? PassTime{parts.compute_s}
                    : PassTime{std::chrono::duration<double>(total).count(), parts};
  return result;
}

std::optional<QueuedTime> queued_pass(Shard& shard, Shard* before, Device& device,
                                      const std::function<c10::IValue()>& input, double compute_s) {
  // Queuing two passes takes no longer than running them, unless the system holds this process up.
  constexpr double margin = 4;
  constexpr double hiccup_s = 0.02;
  const c10::NoGradGuard no_autograd;
  const c10::IValue first = before != nullptr ? device.copy_in(input()) : c10::IValue();
  const c10::IValue second = device.copy_in(input());
  const auto lead_in = [&] {
    if (before != nullptr) before->forward(first);
  };
  return device.time_queued(lead_in, [&] { shard.forward(second); }, hiccup_s + margin * compute_s);
}

}  // namespace shardprof
