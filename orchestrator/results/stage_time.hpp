#pragma once

#include <algorithm>
#include <optional>

#include "common/pass.hpp"

namespace shardprof {

/// The time of layers that run one after another, from an idle device to an idle device.
///
/// The host queues a layer's kernels while the device still runs those of earlier layers. So a
/// layer is done when the device has got through it, but no sooner than it would be if the device
/// had been idle when the host came to it.
class StageTime {
 public:
  /// `alone_s` is the layer's time on an idle device. Without `queued`, the host waits for it.
  void add(double alone_s, const std::optional<QueuedTime>& queued) {
    if (!queued) {
      host_s_ = device_s_ += alone_s;
      return;
    }
    device_s_ = std::max(device_s_ + std::min(queued->device_s, alone_s), host_s_ + alone_s);
    host_s_ += std::min(queued->launch_s, alone_s);
  }

  double seconds() const { return device_s_; }

 private:
  double host_s_ = 0;
  double device_s_ = 0;
};

}  // namespace shardprof
