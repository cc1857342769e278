#pragma once

#include <functional>

#include "worker/device.hpp"
#include "worker/shard.hpp"

namespace shardprof {

struct BackwardResult {
  double seconds = 0;  // 0 if no output depends on anything that has a gradient
  /// Of the tensors that only the graph keeps alive: inputs and outputs too, but not weights.
  std::uint64_t saved_bytes = 0;
};

/// Runs a forward pass untimed, shows its output to `take_output`, and times the gradients of all
/// its floating-point outputs, from an idle device to an idle device.
BackwardResult backward_pass(Shard& shard, Device& device, const c10::IValue& input,
                             bool with_input_gradients,
                             const std::function<void(const c10::IValue&)>& take_output);

}  // namespace shardprof
