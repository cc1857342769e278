#pragma once

#include <map>

#include "common/shared_memory.hpp"
#include "worker/device/device.hpp"
#include "worker/device/device_memory.hpp"
#include "worker/pipeline/queue.hpp"
#include "worker/runtimes/runtime.hpp"
#include "worker/tensors/digest.hpp"

namespace shardprof {

/// Runs one stage of a pipeline. With no stage before it, it makes the microbatches itself.
/// The model's first input for that microbatch. It differs from those before it, so that a stale or
/// misplaced one gives another output, and its values stay in their range.
at::Tensor varied(const at::Tensor& tensor, int number);

class StageJob {
 public:
  StageJob(const Runtime& runtime, const msg::LoadStage& request, const Segment& inputs);

  std::string device_uuid() const { return device_->uuid(); }
  void connect(msg::Side side, Channel neighbour);
  msg::Streamed stream(const msg::Stream& request, StageClocks clocks);
  /// Frees the stage first, and holds one layer at a time, so the model need not fit.
  std::string check_outputs(const msg::CheckOutputs& request);

 private:
  c10::IValue microbatch(int number) const;
  msg::Streamed run_microbatches(const msg::Stream& request, StageClocks& clocks);

  const Runtime& runtime_;
  BundleLayout inputs_layout_;
  Mapping inputs_;
  std::unique_ptr<Shard> shard_;
  std::unique_ptr<Device> device_;
  std::optional<DeviceMemory> device_memory_;
  std::optional<QueueReceiver> before_;
  std::optional<QueueSender> after_;
  std::map<int, Digest> outputs_;  // by microbatch
};

}  // namespace shardprof
