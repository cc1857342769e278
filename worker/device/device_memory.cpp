#include "worker/device/device_memory.hpp"

#include <algorithm>
#include <array>
#include <set>

namespace shardprof {
namespace {

// As in c10/core/AllocatorConfig.h.
constexpr std::uint64_t mebibyte = 1 << 20;
constexpr std::uint64_t least_block_bytes = 512;
constexpr std::uint64_t largest_small_bytes = mebibyte;
constexpr std::uint64_t small_segment_bytes = 2 * mebibyte;
constexpr std::uint64_t large_segment_bytes = 20 * mebibyte;
constexpr std::uint64_t least_alone_bytes = 10 * mebibyte;  // from which a segment is made to fit
constexpr std::uint64_t alone_step_bytes = 2 * mebibyte;

std::uint64_t rounded_up(std::uint64_t bytes, std::uint64_t step) {
  return (bytes + step - 1) / step * step;
}

std::uint64_t segment_for(std::uint64_t bytes) {
  if (bytes <= largest_small_bytes) return small_segment_bytes;
  return bytes < least_alone_bytes ? large_segment_bytes : rounded_up(bytes, alone_step_bytes);
}

std::int64_t growth(std::uint64_t before, std::uint64_t after) {
  return static_cast<std::int64_t>(after - before);
}

}  // namespace

std::uint64_t packed_bytes(const std::vector<std::uint64_t>& sizes) {
  constexpr std::uint64_t layers = 256;
  std::array<std::multiset<std::uint64_t>, 2> gaps;  // small tensors have segments of their own
  std::uint64_t reserved = 0;
  std::uint64_t allocated = 0;
  for (std::uint64_t layer = 0; layer < layers; ++layer) {
    for (const std::uint64_t size : sizes) {
      if (size == 0) continue;
      const std::uint64_t bytes = rounded_up(size, least_block_bytes);
      std::multiset<std::uint64_t>& pool = gaps.at(bytes <= largest_small_bytes ? 0 : 1);
      auto best = pool.lower_bound(bytes);
      if (best == pool.end()) {
        best = pool.insert(segment_for(bytes));
        reserved += *best;
      }
      pool.insert(pool.extract(best).value() - bytes);
      allocated += bytes;
    }
  }
  // The last segments are still being filled, which a stage pays for once and not for each layer.
  for (const auto& pool : gaps) reserved -= pool.empty() ? 0 : *pool.rbegin();
  return std::max(reserved, allocated) / layers;
}

DeviceMemory::DeviceMemory(Device& device) : device_(device) {
  compute_a_little(device);
  device.empty_cache();
  base_ = device.memory();
}

void DeviceMemory::watch(const std::function<void()>& step) {
  // The other workers are stopped meanwhile. Other programs can disturb the free memory.
  const std::optional<DriverCount> before = device_.driver_count();
  const std::uint64_t free_before = device_.free_bytes();
  const std::uint64_t reserved_before = device_.memory().reserved;
  step();
  const std::optional<DriverCount> after = device_.driver_count();
  library_bytes_ += before && after ? growth(before->bytes, after->bytes)
                                    : growth(device_.free_bytes(), free_before);
  library_bytes_ -= growth(reserved_before, device_.memory().reserved);
}

DeviceUse DeviceMemory::use(const AllocatorBytes& counters) const {
  const auto positive = [](std::int64_t bytes) {
    return static_cast<std::uint64_t>(std::max<std::int64_t>(bytes, 0));
  };
  return {.peak_bytes = positive(growth(base_.allocated, counters.peak)),
          .reserved_bytes = positive(growth(base_.reserved, counters.reserved)),
          .library_bytes = positive(library_bytes_)};
}

}  // namespace shardprof
