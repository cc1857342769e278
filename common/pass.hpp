// What a worker measures in one forward pass.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace shardprof {

/// Of the queue between two stages: one that is computed on, and one that is filled meanwhile.
constexpr int queue_slots = 2;

/// A layer on a device that queues its work. Within a stage these two overlap.
struct QueuedTime {
  double launch_s = 0;  // that the host takes to queue the layer's kernels
  double device_s = 0;  // that the device takes to run them, when none has to wait for the host

  bool operator==(const QueuedTime&) const = default;
};

/// The steps of a pass on an accelerator.
struct PassParts {
  double copy_in_s = 0;
  double compute_s = 0;
  double copy_out_s = 0;
  std::optional<QueuedTime> queued;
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

/// What a worker takes on an accelerator, beyond what one with no model does.
struct DeviceUse {
  std::uint64_t peak_bytes = 0;      // that the allocator gave out at one time
  std::uint64_t reserved_bytes = 0;  // that the allocator took from the device for that
  std::uint64_t library_bytes = 0;   // that did not go through it, such as kernels' code
  bool leaves_on_host = false;       // the layer has put an output on the CPU
};

/// What a GPU's driver counts for a process. A sandbox such as gVisor is one process to the driver,
/// so the count also follows what other workers there take or free after this one has started.
struct DriverCount {
  std::string account;  // the same for all workers that are counted together
  std::uint64_t bytes = 0;
};

struct PassMemory {
  std::uint64_t peak_bytes = 0;  // of tensors on the device, beyond weights and inputs
  std::uint64_t peak_rss_bytes = 0;
  std::optional<DeviceUse> device;
  Footprint footprint;
  std::uint64_t saved_bytes = 0;  // by the forward pass, where a backward one follows
};

}  // namespace shardprof
