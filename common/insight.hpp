// What a worker finds out about why a layer is slow or large.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/tensors.hpp"

namespace shardprof {

/// The bytes of a worker's anonymous resident memory.
struct MemoryPhases {
  std::uint64_t before_load = 0;
  std::uint64_t after_load = 0;
  std::uint64_t after_passes = 0;
  std::uint64_t after_release = 0;
  std::uint64_t after_trim = 0;
};

/// What was allocated and not freed, after so many passes.
struct HeldBytes {
  std::uint64_t passes = 0;
  std::uint64_t bytes = 0;
  std::uint64_t tensor_bytes = 0;  // of those; unlike the rest of the heap they have no noise
};

/// One call of an operator, or one kernel on a device.
struct OpEvent {
  std::string name;
  std::int64_t start_ns = 0;  // of the system clock
  std::int64_t duration_ns = 0;
  std::uint64_t thread = 0;  // or stream
  bool on_device = false;
  std::uint64_t link = 0;  // which an operator shares with the kernels that it launches
  std::vector<Shape> input_shapes;
  std::uint64_t flops = 0;
  std::string module;
};

/// Tensors that are alike.
struct TensorGroup {
  std::uint64_t bytes = 0;  // of each
  Shape shape;
  std::string dtype;
  std::string device;
  std::uint64_t count = 0;
};

/// The tensors that can be reached in one phase, against those of the phase before.
struct TensorPhase {
  std::string name;
  std::uint64_t reachable_bytes = 0;
  std::uint64_t allocated_bytes = 0;  // by the CPU's allocator
  std::optional<std::uint64_t> device_allocated_bytes;
  std::vector<TensorGroup> added;  // the largest, in order
  std::vector<TensorGroup> removed;
};

}  // namespace shardprof
