#pragma once

#include "common/shared_memory.hpp"
#include "worker/device/device.hpp"
#include "worker/device/device_memory.hpp"
#include "worker/pipeline/conversations.hpp"
#include "worker/pipeline/steps.hpp"
#include "worker/runtimes/runtime.hpp"
#include "worker/tensors/digest.hpp"

namespace shardprof {

/// The model's first input for that microbatch. It differs from those before it, so that a stale or
/// misplaced one gives another output, and its values stay in their range.
at::Tensor varied(const at::Tensor& tensor, int number);

/// The same for all the model's inputs. With no number, they are as they were profiled.
c10::IValue microbatch_of(const c10::IValue& inputs, std::optional<int> number);

/// Runs one host's part of a pipeline, which is usually one stage. The first stage makes the
/// microbatches itself.
class StageJob {
 public:
  StageJob(const Runtime& runtime, const msg::LoadStage& request, const Segment& inputs);

  std::string device_uuid() const { return device_->uuid(); }
  void connect(const msg::Connect& request, Channel other);
  msg::StreamedStages stream(const msg::Stream& request, StageClocks clocks);
  /// Frees the stage first, and holds one layer at a time, so the model need not fit. `segment` has
  /// the request's values, and gets the reply's.
  msg::Chained check_outputs(const msg::CheckOutputs& request, std::optional<Segment>& segment);

 private:
  // Outside training a stage has at most one queue each way. Null if it has none.
  QueueReceiver* before() { return queues_.in.empty() ? nullptr : &queues_.in.begin()->second; }
  QueueSender* after() { return queues_.out.empty() ? nullptr : &queues_.out.begin()->second; }

  msg::StreamedStages run_steps(const msg::Stream& request, StageClocks& clocks);
  msg::Streamed run_microbatches(const msg::Stream& request, StageClocks& clocks);
  msg::Streamed run_conversations(const msg::Stream& request, StageClocks& clocks);
  void read_memory(msg::Streamed& reply);
  /// Calls `run` with each layer in turn, on its stage's device and threads.
  void for_each_layer(const msg::CheckOutputs& request,
                      const std::function<void(Shard&, Device&, bool is_last)>& run);
  /// Each takes `values` through the chain, and starts with the model's inputs if there are none.
  std::string check_microbatches(const msg::CheckOutputs& request,
                                 std::vector<c10::IValue>& values);
  std::string check_tokens(const msg::CheckOutputs& request, std::vector<c10::IValue>& values);

  const Runtime& runtime_;
  msg::LoadStage loaded_;
  bool is_first_;
  bool is_joined_;  // its layers are one module
  Mapping input_memory_;
  c10::IValue inputs_;  // which cannot be written to
  std::unique_ptr<Shard> shard_;
  std::vector<std::unique_ptr<Shard>> later_shards_;
  std::unique_ptr<Device> device_;
  std::optional<DeviceMemory> device_memory_;
  Queues queues_;
  std::optional<Steps> steps_;
  std::vector<std::optional<int>> checked_;  // the numbers of those microbatches
  std::vector<Digest> outputs_;              // of each of them, in the last stage
  std::optional<msg::Generate> schedule_;
};

}  // namespace shardprof
