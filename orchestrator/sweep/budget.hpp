#pragma once

#include <cstdint>
#include <limits>

#include "common/pass.hpp"

namespace shardprof {

constexpr std::uint64_t no_limit = std::numeric_limits<std::uint64_t>::max();

/// What the live workers may take together.
struct Budget {
  Footprint memory{no_limit, no_limit};
  /// Several layers whose weights exceed either are not tried together. One layer is always tried.
  Footprint largest_range{no_limit, no_limit};
  std::size_t most_workers = 1;
};

inline Footprint operator+(const Footprint& a, const Footprint& b) {
  return {a.host_bytes + b.host_bytes, a.device_bytes + b.device_bytes};
}

inline bool fits(const Footprint& needed, const Footprint& limit) {
  return needed.host_bytes <= limit.host_bytes && needed.device_bytes <= limit.device_bytes;
}

}  // namespace shardprof
