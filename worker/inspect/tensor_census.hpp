#pragma once

#include <ATen/core/Tensor.h>

#include <map>

#include "common/insight.hpp"
#include "worker/device.hpp"

namespace shardprof {

/// Follows which tensors come and go from phase to phase. It keeps none of them alive.
class TensorCensus {
 public:
  explicit TensorCensus(const Device& device) : device_(device) {}

  /// Views of one storage count once, at its size.
  void add_phase(const std::string& name, const std::vector<at::Tensor>& reachable);
  const std::vector<TensorPhase>& phases() const { return phases_; }

 private:
  /// By bytes, shape, type and device.
  using Counts =
      std::map<std::tuple<std::uint64_t, Shape, std::string, std::string>, std::uint64_t>;

  static std::vector<TensorGroup> largest_surplus(const Counts& counts, const Counts& others);

  const Device& device_;
  Counts latest_;
  std::vector<TensorPhase> phases_;
};

}  // namespace shardprof
