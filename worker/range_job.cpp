#include "worker/range_job.hpp"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "worker/host_allocator.hpp"
#include "worker/values.hpp"

namespace shardprof {
namespace {

using Duration = std::chrono::steady_clock::duration;

template <typename Step>
Duration duration_of(const Step& step) {
  const auto start = std::chrono::steady_clock::now();
  step();
  return std::chrono::steady_clock::now() - start;
}

}  // namespace

RangeJob::RangeJob(const msg::Load& request, Segment inputs)
    : inputs_({request.inputs, std::move(inputs)}) {
  const c10::NoGradGuard no_autograd;
  Duration loading{};
  loaded_.memory_bytes = memory_added_by(
      [&] { loading = duration_of([&] { shard_ = load_script_shard(request.files); }); });
  loaded_.weights_bytes = shard_->weights_bytes();

  device_ = open_device(request.device);
  const std::uint64_t before_move = device_->memory().allocated;
  loading += duration_of([&] {
    shard_->move_to(device_->id());
    device_->synchronize();
  });
  loaded_.seconds = std::chrono::duration<double>(loading).count();
  if (!device_->id().is_cpu()) {
    loaded_.device_weights_bytes = device_->memory().allocated - before_move;
  }
  keep_freed_memory();
  lead_in_.emplace(request, *shard_, *device_, inputs_);
}

msg::Passed RangeJob::pass(const msg::Pass& request, std::optional<Segment>& outputs) {
  msg::Passed reply;
  if (shortest_pass_s_) {
    reply.led_in = request.lead_in && lead_in_->run(*shortest_pass_s_);
  } else if (request.timed) {
    inputs_.unshare();  // otherwise the warm-up takes those faults
  }
  const PassResult result = timed_pass(*shard_, *device_, inputs_.fresh_value());
  const double compute_s = result.time.parts ? result.time.parts->compute_s : result.time.total_s;
  shortest_pass_s_ = std::min(compute_s, shortest_pass_s_.value_or(compute_s));
  reply.time = result.time;
  reply.memory = memory_after(result);
  reply.outputs = describe_tensors(result.output);
  if (request.publish) {
    Bundle bundle = publish_bundle(result.output);
    reply.published = std::move(bundle.layout);
    outputs = std::move(bundle.segment);
  }
  return reply;
}

PassMemory RangeJob::memory_after(const PassResult& result) {
  const ResidentMemory::Peak resident = resident_.read_peak();
  memory_.peak_bytes = result.memory.peak - result.bytes_before;
  memory_.footprint = {resident.own_bytes, result.memory.reserved};
  // The twin counts against the budget, but is no part of the shard.
  if (!lead_in_->has_twin()) memory_.peak_rss_bytes = resident.bytes;
  if (!device_->id().is_cpu()) {
    memory_.device_peak_bytes = result.memory.peak - lead_in_->twin_bytes();
  }
  return memory_;
}

}  // namespace shardprof
