#include "worker/range_job.hpp"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "worker/timed_pass.hpp"
#include "worker/values.hpp"

namespace shardprof {

RangeJob::RangeJob(const msg::Load& request, Segment inputs)
    : inputs_({request.inputs, std::move(inputs)}) {
  const c10::NoGradGuard no_autograd;
  const std::uint64_t before = settled_anonymous_bytes();
  shard_ = load_script_shard(request.files);
  loaded_.memory_bytes = std::max(settled_anonymous_bytes(), before) - before;
  loaded_.weights_bytes = shard_->weights_bytes();
  device_ = open_device(request.device);
  shard_->move_to(device_->id());
}

msg::Passed RangeJob::pass(const msg::Pass& request, std::optional<Segment>& outputs) {
  if (request.timed && !has_run_) inputs_.unshare();  // otherwise the warm-up takes those faults
  has_run_ = true;
  const PassResult result = timed_pass(*shard_, *device_, inputs_.fresh_value());
  msg::Passed reply{.seconds = result.time.count(), .outputs = describe_tensors(result.output)};
  if (request.publish) {
    Bundle bundle = publish_bundle(result.output);
    reply.published = std::move(bundle.layout);
    outputs = std::move(bundle.segment);
  }
  reply.footprint_bytes = footprint_.read_bytes();
  return reply;
}

}  // namespace shardprof
