#pragma once

#include <memory>
#include <optional>

#include "common/messages.hpp"
#include "worker/device/device.hpp"
#include "worker/device/device_memory.hpp"
#include "worker/device/host_memory.hpp"
#include "worker/measure/trainer.hpp"

namespace shardprof {

/// Layers on the CPU, and what loading them took.
struct LoadedLayers {
  LoadedLayers(const Runtime& runtime, const std::vector<msg::LayerFile>& files);

  std::unique_ptr<Shard> shard;
  msg::Loaded figures;
  std::uint64_t object_bytes = 0;  // the part of its memory that is no tensors
  MemoryPhases phases;
  ResidentMemory resident;
};

/// Measures one range of layers. A process runs at most one, so that its memory readings are clean.
class RangeJob {
 public:
  RangeJob(const Runtime& runtime, LoadedLayers layers, const msg::Load& request, Segment inputs);

  const msg::Loaded& loaded() const { return loaded_; }
  /// `outputs` receives the segment if the request asks to publish.
  msg::Passed pass(const msg::Pass& request, std::optional<Segment>& outputs);
  msg::Seconds loop(const msg::Loop& request, StageClocks clocks);
  /// Frees the shard, after which there can be no pass.
  msg::Released release();

 private:
  c10::IValue forward(const msg::Pass& request, msg::Passed& reply);
  void backward(msg::Passed& reply, const std::function<void(const c10::IValue&)>& take_output);
  void train(msg::Passed& reply, const std::function<void(const c10::IValue&)>& take_output);
  void time_queued(const Workload& workload, PassParts& parts);
  void note_held_bytes();
  void watching_libraries(const std::function<void()>& step);
  std::uint64_t reserved_bytes() const;
  PassMemory memory_after(const PassResult& result);

  PassInputs inputs_;
  std::vector<Workload> workloads_;
  std::unique_ptr<Shard> shard_;
  std::unique_ptr<Device> device_;
  std::optional<DeviceMemory> device_memory_;
  std::optional<LeadIn> lead_in_;
  std::optional<Trainer> trainer_;
  msg::Loaded loaded_;
  std::uint64_t loaded_object_bytes_;
  ResidentMemory resident_;
  PassMemory memory_;
  std::vector<std::optional<double>> shortest_pass_s_;  // by workload
  bool is_backward_;
  bool is_first_layer_;
  int queued_attempts_;  // that may yet fail in a row; 0 for a shard that is not timed so
  bool has_queued_ = false;
  MemoryPhases phases_;
  std::uint64_t passes_ = 0;  // with those of the lead-in
  std::vector<HeldBytes> held_;
};

}  // namespace shardprof
