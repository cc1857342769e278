#pragma once

#include <algorithm>
#include <cmath>
#include <set>

#include "common/manifest.hpp"

namespace shardprof {

/// Capped far above any real size, so that a sum over all the layers cannot overflow.
inline std::uint64_t whole_bytes(double bytes) {
  constexpr double most_bytes = 9e14;
  return static_cast<std::uint64_t>(std::round(bytes < most_bytes ? bytes : most_bytes));
}

/// Sums bytes over layers, with a weight that several of them hold counted once.
class DistinctWeights {
 public:
  /// `bytes` includes the layer's shared weights.
  void add(std::uint64_t bytes, const SharedWeights& shared) {
    for (const auto& [id, size] : shared) {
      if (!seen_.insert(id).second) bytes -= std::min(bytes, size);
    }
    bytes_ += bytes;
  }

  std::uint64_t bytes() const { return bytes_; }

 private:
  std::set<std::string> seen_;
  std::uint64_t bytes_ = 0;
};

}  // namespace shardprof
