// What a worker measures in one forward pass.
#pragma once

#include <cstdint>
#include <optional>

namespace shardprof {

/// Of the queue between two stages: one that is computed on, and one that is filled meanwhile.
constexpr int queue_slots = 2;

/// The steps of a pass on an accelerator.
struct PassParts {
  double copy_in_s = 0;
  double compute_s = 0;
  double copy_out_s = 0;
};

struct PassTime {
  double total_s = 0;
  std::optional<PassParts> parts;
};

/// Memory that a worker has to itself, and that counts against the budgets.
struct Footprint {
  std::uint64_t host_bytes = 0;
  std::uint64_t device_bytes = 0;
};

struct PassMemory {
  std::uint64_t peak_bytes = 0;  // of tensors on the device, beyond weights and inputs
  std::uint64_t peak_rss_bytes = 0;
  std::optional<std::uint64_t> device_peak_bytes;  // all that an accelerator's allocator gave out
  Footprint footprint;
  std::uint64_t saved_bytes = 0;  // by the forward pass, where a backward one follows
};

}  // namespace shardprof
