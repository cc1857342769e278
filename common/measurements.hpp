// What a worker measures.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/limits.hpp"
#include "common/tensors.hpp"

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

/// In training, where a pass goes forward and backward.
struct TrainingTime {
  double forward_s = 0;    // of the pass
  double optimizer_s = 0;  // after it
};

struct PassTime {
  double total_s = 0;
  std::optional<PassParts> parts;
  std::optional<TrainingTime> training;
  std::optional<double> experts_s;  // This is the part of the total that routed experts take.
  double entry_s = 0;               // The total leaves this out; see `Shard::take_entry_s`.
};

/// A decoder's first pass in a worker, which is of the whole prompt and fills its cache.
struct FirstPrompt {
  double seconds = 0;
  std::uint64_t peak_bytes = 0;
};

/// What a stage spends on passing on a value of that size, beside its layers.
struct HandOver {
  std::uint64_t bytes = 0;
  double send_s = 0;
  double receive_s = 0;

  bool operator==(const HandOver&) const = default;
  static constexpr auto fields() {
    return std::tuple{
        field::required("bytes", &HandOver::bytes),
        field::required("send_time", &HandOver::send_s).rounded(7),
        field::required("receive_time", &HandOver::receive_s).rounded(7),
    };
  }
};

/// Memory that a worker has to itself, and that counts against the budgets.
struct Footprint {
  std::uint64_t host_bytes = 0;
  std::uint64_t device_bytes = 0;
};

/// What a GPU's driver counts for a process. A sandbox such as gVisor is one process to the driver,
/// so the count also follows what other workers there take or free after this one has started.
struct DriverCount {
  std::string account;  // the same for all workers that are counted together
  std::uint64_t bytes = 0;
};

/// What a worker reports with each pass, and a row stores as it is. docs/formats.md has the
/// meanings.
struct MemoryFigures {
  std::optional<std::uint64_t> peak_bytes;  // of tensors on the device, beyond weights and inputs
  std::optional<std::uint64_t> peak_rss_bytes;
  // Only on an accelerator; see worker/device/device_memory.hpp.
  std::optional<std::uint64_t> device_weights_bytes;
  std::optional<std::uint64_t> device_peak_bytes;
  std::optional<std::uint64_t> device_packed_bytes;
  std::optional<std::uint64_t> device_reserved_bytes;
  std::optional<std::uint64_t> device_library_bytes;

  static constexpr auto fields() {
    return std::tuple{
        field::optional("peak_bytes", &MemoryFigures::peak_bytes),
        field::optional("peak_rss_bytes", &MemoryFigures::peak_rss_bytes),
        field::optional("device_weights_bytes", &MemoryFigures::device_weights_bytes),
        field::optional("device_peak_bytes", &MemoryFigures::device_peak_bytes),
        field::optional("device_packed_bytes", &MemoryFigures::device_packed_bytes),
        field::optional("device_reserved_bytes", &MemoryFigures::device_reserved_bytes),
        field::optional("device_library_bytes", &MemoryFigures::device_library_bytes),
    };
  }
};

/// What training takes beside the weights. docs/formats.md has the meanings.
struct TrainingMemory {
  std::uint64_t gradient_bytes = 0;
  std::uint64_t optimizer_bytes = 0;
  std::uint64_t master_bytes = 0;
  std::uint64_t optimizer_peak_bytes = 0;
  std::uint64_t recomputed_bytes = 0;
  std::uint64_t gradient_out_bytes = 0;
  // For each tensor, its bytes if it is among the saved ones, and else 0:
  std::vector<std::uint64_t> saved_inputs;
  std::vector<std::uint64_t> saved_outputs;
  std::map<std::string, std::uint64_t> shared_gradients;

  /// What stays from step to step.
  std::uint64_t state_bytes() const { return gradient_bytes + optimizer_bytes + master_bytes; }

  static constexpr auto fields() {
    return std::tuple{
        field::required("gradient_bytes", &TrainingMemory::gradient_bytes),
        field::required("optimizer_bytes", &TrainingMemory::optimizer_bytes),
        field::required("master_bytes", &TrainingMemory::master_bytes),
        field::required("optimizer_peak_bytes", &TrainingMemory::optimizer_peak_bytes),
        field::required("saved_recomputing_bytes", &TrainingMemory::recomputed_bytes),
        field::required("gradient_out_bytes", &TrainingMemory::gradient_out_bytes),
        field::always("saved_inputs", &TrainingMemory::saved_inputs),
        field::always("saved_outputs", &TrainingMemory::saved_outputs),
        field::optional("shared_gradients", &TrainingMemory::shared_gradients),
    };
  }
};

struct PassMemory {
  MemoryFigures figures;
  Footprint footprint;
  bool leaves_on_host = false;    // on an accelerator: the layer has put an output on the CPU
  std::uint64_t saved_bytes = 0;  // by the forward pass, where a backward one follows
  /// A cache for the largest workload, or the state of training. Only RSS has it in it.
  std::uint64_t set_aside_bytes = 0;
  std::optional<TrainingMemory> training;
};

/// What llama.cpp sets aside for a device's passes, when each user has room for that context.
struct ComputeBuffer {
  std::int64_t context = 0;
  std::uint64_t bytes = 0;
  bool without_flash = false;

  static constexpr auto fields() {
    return std::tuple{
        field::required("context", &ComputeBuffer::context).within(1, limits::tokens),
        field::required("bytes", &ComputeBuffer::bytes),
        field::optional("without_flash_attention", &ComputeBuffer::without_flash),
    };
  }
};

/// How llama.cpp works with a device other than the CPU. The latency and the rate are of a copy
/// to it. A detour is what a token loses when a block on the device has a weight on the CPU. A
/// device that is lent computes the CPU's blocks for a prompt. One that overlaps can work on a
/// micro-batch while another device works on the next. A host buffer is memory of the host that
/// the device's backend offers for the CPU's weights.
struct LlamaDevice {
  double latency_s = 0;
  double bytes_per_s = 0;
  double detour_s = 0;
  bool is_lent = false;
  bool overlaps = false;
  bool has_host_buffer = false;

  static constexpr auto fields() {
    return std::tuple{
        field::required("latency", &LlamaDevice::latency_s).rounded(7),
        field::required("bytes_per_s", &LlamaDevice::bytes_per_s).rounded(0),
        field::required("detour_time", &LlamaDevice::detour_s).rounded(7),
        field::required("computes_for_cpu", &LlamaDevice::is_lent),
        field::required("overlaps", &LlamaDevice::overlaps),
        field::required("host_buffer", &LlamaDevice::has_host_buffer),
    };
  }
};

// What a worker finds out about why a layer is slow or large.

/// The bytes of a worker's anonymous resident memory.
struct MemoryPhases {
  std::uint64_t before_load = 0;
  std::uint64_t after_load = 0;
  std::uint64_t after_passes = 0;
  std::uint64_t after_release = 0;
  std::uint64_t after_trim = 0;

  static constexpr auto fields() {
    return std::tuple{
        field::required("before_load", &MemoryPhases::before_load),
        field::required("after_load", &MemoryPhases::after_load),
        field::required("after_passes", &MemoryPhases::after_passes),
        field::required("after_release", &MemoryPhases::after_release),
        field::required("after_trim", &MemoryPhases::after_trim),
    };
  }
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

  static constexpr auto fields() {
    return std::tuple{
        field::required("bytes", &TensorGroup::bytes),
        field::always("shape", &TensorGroup::shape),
        field::required("dtype", &TensorGroup::dtype).dtype(),
        field::required("device", &TensorGroup::device),
        field::required("count", &TensorGroup::count),
    };
  }
};

/// The tensors that can be reached in one phase, against those of the phase before.
struct TensorPhase {
  std::string name;
  std::uint64_t reachable_bytes = 0;
  std::uint64_t allocated_bytes = 0;  // by the CPU's allocator
  std::optional<std::uint64_t> device_allocated_bytes;
  std::vector<TensorGroup> added;  // the largest, in order
  std::vector<TensorGroup> removed;

  static constexpr auto fields() {
    return std::tuple{
        field::required("phase", &TensorPhase::name),
        field::required("reachable_bytes", &TensorPhase::reachable_bytes),
        field::required("allocated_bytes", &TensorPhase::allocated_bytes),
        field::optional("device_allocated_bytes", &TensorPhase::device_allocated_bytes),
        field::always("added", &TensorPhase::added),
        field::always("removed", &TensorPhase::removed),
    };
  }
};

}  // namespace shardprof
