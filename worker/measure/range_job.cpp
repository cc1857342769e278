#include "worker/measure/range_job.hpp"

#include <algorithm>
#include <c10/core/GradMode.h>
#include <set>

#include "common/error.hpp"
#include "worker/tensors/error_text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

/// Enough to tell steady growth from a step.
constexpr std::size_t most_readings = 24;
/// Until the compiler has optimised a shard, each pass can load other kernels.
constexpr std::uint64_t loading_passes = 3;
/// So that one outlier is not taken for a layer that waits for its device.
constexpr int queued_attempts = 2;

std::vector<std::uint64_t> storage_sizes(const std::vector<at::Tensor>& tensors) {
  std::set<const c10::StorageImpl*> seen;
  std::vector<std::uint64_t> sizes;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cpu() || !tensor.has_storage()) continue;
    if (seen.insert(tensor.storage().unsafeGetStorageImpl()).second) {
      sizes.push_back(tensor.storage().nbytes());
    }
  }
  return sizes;
}

/// What the heap holds beside tensors.
std::uint64_t object_bytes() { return heap_bytes_in_use() - host_allocated_bytes(); }

template <typename Work>
double seconds_of(const Work& step) {
  const auto start = std::chrono::steady_clock::now();
  step();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

LoadedLayers::LoadedLayers(const Runtime& runtime, const std::vector<msg::LayerFile>& files) {
  const c10::NoGradGuard no_autograd;
  const std::uint64_t before = shardprof::object_bytes();
  figures.memory_bytes = memory_added_by(
      [&] { figures.seconds = seconds_of([&] { shard = runtime.load(files); }); }, phases);
  object_bytes = std::max(shardprof::object_bytes(), before) - before;
  figures.weights_bytes = shard->weights_bytes();
  resident.calibrate();  // Other workers load meanwhile, while none runs during a pass.
}

RangeJob::RangeJob(const Runtime& runtime, LoadedLayers layers, const msg::Load& request,
                   Segment inputs)
    : inputs_({request.inputs, std::move(inputs)}),
      workloads_(request.workloads),
      shard_(std::move(layers.shard)),
      loaded_(layers.figures),
      loaded_object_bytes_(layers.object_bytes),
      resident_(layers.resident),
      shortest_pass_s_(workloads_.size()),
      is_backward_(workloads_.at(0).kind == Workload::Kind::backward),
      is_first_layer_(request.files.at(0).layer == 1),
      queued_attempts_(request.files.size() == 1 ? queued_attempts : 0),
      phases_(layers.phases) {
  held_.reserve(most_readings);
  const c10::NoGradGuard no_autograd;
  if (is_backward_ && shard_->parameters().empty()) {
    loaded_.looks_frozen = std::ranges::any_of(shard_->tensors(), [](const at::Tensor& tensor) {
      return tensor.is_floating_point() && tensor.dim() > 1;
    });
  }

  device_ = open_device(request.device);
  if (!device_->id().is_cpu()) device_memory_.emplace(*device_);
  const std::uint64_t before_move = device_->memory().allocated;
  watching_libraries([&] {
    loaded_.seconds += seconds_of([&] {
      shard_->move_to(device_->id());
      device_->synchronize();
    });
  });
  if (device_memory_) {
    device_->empty_cache();
    memory_.figures.device_weights_bytes = device_->memory().allocated - before_move;
    if (device_->memory().segments > 0) {
      memory_.figures.device_packed_bytes = packed_bytes(storage_sizes(shard_->tensors()));
    }
  }
  if (const Workload& workload = workloads_[0]; workload.trains()) {
    trainer_.emplace(*shard_, *device_, request.files, request.is_last, workload.optimizer);
    memory_.set_aside_bytes = trainer_->memory().state_bytes();
  }
  if (!shard_->keeps_usual_allocator()) keep_freed_memory();
  lead_in_.emplace(runtime, request, *shard_, *device_, inputs_);
}

msg::Passed RangeJob::pass(const msg::Pass& request, std::optional<Segment>& outputs) {
  if (!shard_) throw Error("the layers have been released");
  msg::Passed reply;
  const auto publish = [&](const c10::IValue& output) {
    if (!request.publish || reply.published) return;
    Bundle bundle = publish_bundle(output);
    reply.published = std::move(bundle.layout);
    outputs = std::move(bundle.segment);
  };
  const auto take_output = [&](const c10::IValue& output) {
    reply.outputs = describe_tensors(output);
    publish(output);
  };
  if (const KvCache* cache = shard_->cache(); cache != nullptr && passes_ == 0) {
    watching_libraries([&] {
      const PassResult prompt = inputs_.prepare(*shard_, *device_, workloads_);
      reply.first_prompt = {prompt.time.total_s, prompt.memory.peak - prompt.bytes_before};
      publish(prompt.output);
    });
    memory_.set_aside_bytes = cache->bytes();
  }
  note_held_bytes();
  if (is_backward_) {
    backward(reply, take_output);
  } else if (trainer_) {
    if (request.lead_in) lead_in_->wake();
    train(reply, take_output);
  } else {
    take_output(forward(request, reply));
  }
  return reply;
}

c10::IValue RangeJob::forward(const msg::Pass& request, msg::Passed& reply) {
  const Workload& workload = workloads_.at(request.workload);
  std::optional<double>& shortest_s = shortest_pass_s_[request.workload];
  PassInputs::seek(*shard_, workload);
  if (shortest_s) {
    const int led_in = request.lead_in ? lead_in_->run(workload, *shortest_s) : 0;
    reply.led_in = led_in > 0;
    passes_ += led_in;
  } else if (request.timed) {
    inputs_.reader().unshare();  // otherwise the warm-up takes those faults
  }
  PassResult result;
  const auto next_input = [&] {
    c10::IValue input = inputs_.next(workload);
    if (workload.generates()) reply.inputs = describe_tensors(input);
    return input;
  };
  const auto run = [&] {
    result = request.timed && request.lead_in && shortest_s
                 ? steady_pass(*shard_, *device_, next_input)
                 : timed_pass(*shard_, *device_, next_input());
  };
  if (passes_ < loading_passes || !shortest_s) {
    watching_libraries(run);
  } else {
    run();
  }
  passes_ += result.is_repeat ? 2 : 1;
  const double compute_s = result.time.parts ? result.time.parts->compute_s : result.time.total_s;
  shortest_s = std::min(compute_s, shortest_s.value_or(compute_s));
  reply.time = result.time;
  if (const KvCache* cache = shard_->cache(); cache != nullptr && cache->grows())
    memory_.set_aside_bytes = cache->bytes();
  reply.memory = memory_after(result);
  if (request.timed && reply.time.parts) time_queued(workload, *reply.time.parts);
  reply.memory.footprint.device_bytes = reserved_bytes();
  return std::move(result.output);
}

msg::Seconds RangeJob::loop(const msg::Loop& request, StageClocks clocks) {
  // This is many times what it takes to wake the workers one after another.
  constexpr std::chrono::milliseconds enough(20);
  if (!shard_) throw Error("the layers have been released");
  const Workload& workload = workloads_.at(request.workload);
  PassInputs::seek(*shard_, workload);
  if (trainer_) {
    lead_in_->wake();
  } else if (request.lead_in) {
    lead_in_->run(workload, shortest_pass_s_[request.workload].value_or(0));
  }

  const auto pass = [&] {
    const c10::IValue input = inputs_.next(workload);
    return (trainer_ ? trainer_->timed_pass(input) : timed_pass(*shard_, *device_, input))
        .time.total_s;
  };
  double seconds = 0;
  int passes = 0;
  const auto end = std::chrono::steady_clock::now() + enough;
  for (; passes == 0 || std::chrono::steady_clock::now() < end; ++passes) seconds += pass();

  clocks.tick(request.stage);
  for (std::size_t other = 0; other < request.stages; ++other) {
    while (clocks.ticks(other) == 0) pass();
  }
  return {seconds / passes};
}

void RangeJob::watching_libraries(const std::function<void()>& step) {
  if (device_memory_) {
    device_memory_->watch(step);
  } else {
    step();
  }
}

void RangeJob::time_queued(const Workload& workload, PassParts& parts) {
  if (queued_attempts_ == 0 || !device_->can_time_queued()) return;
  Shard* before = lead_in_->runner_for(workload);
  has_queued_ = true;
  try {
    parts.queued = queued_pass(
        *shard_, before, *device_, [&] { return inputs_.next(workload); }, parts.compute_s);
  } catch (const std::exception& error) {
    // It holds a second input, for which a layer that just fits has no room.
    if (!is_out_of_memory(cause_of(error))) throw;
  }
  passes_ += before != nullptr ? 2 : 1;
  queued_attempts_ = parts.queued ? queued_attempts : queued_attempts_ - 1;
}

std::uint64_t RangeJob::reserved_bytes() const {
  if (!device_memory_) return 0;
  const DeviceUse use = device_memory_->use(device_->memory());
  return use.reserved_bytes + use.library_bytes;
}

void RangeJob::backward(msg::Passed& reply,
                        const std::function<void(const c10::IValue&)>& take_output) {
  try {
    const BackwardResult result = backward_pass(*shard_, *device_, inputs_.next(workloads_[0]),
                                                !is_first_layer_, take_output);
    reply.time = {result.seconds};
    reply.memory.saved_bytes = result.saved_bytes;
  } catch (const std::exception& error) {
    reply.backward_failure = cause_of(error);
    if (is_out_of_memory(reply.backward_failure)) throw;
    // The later layers need its outputs all the same.
    take_output(timed_pass(*shard_, *device_, inputs_.next(workloads_[0])).output);
  }
  reply.memory.footprint = {resident_.read_peak().own_bytes, reserved_bytes()};
}

void RangeJob::train(msg::Passed& reply,
                     const std::function<void(const c10::IValue&)>& take_output) {
  PassResult result;
  const auto run = [&] { result = trainer_->timed_step(inputs_.next(workloads_[0]), take_output); };
  if (passes_++ < loading_passes) {
    watching_libraries(run);
  } else {
    run();
  }
  reply.time = result.time;
  reply.memory = memory_after(result);
  reply.memory.footprint.device_bytes = reserved_bytes();
  reply.memory.saved_bytes = trainer_->saved_bytes();
  reply.memory.training = trainer_->memory();
}

void RangeJob::note_held_bytes() {
  if (held_.size() == most_readings) held_.erase(held_.begin());
  const std::uint64_t inputs = inputs_.reader().retained_bytes();
  const std::uint64_t device = device_->id().is_cpu() ? 0 : device_->memory().allocated;
  held_.push_back(
      {passes_, inputs + device + heap_bytes_in_use(), inputs + device + host_allocated_bytes()});
}

msg::Released RangeJob::release() {
  note_held_bytes();
  // The twin is no part of the shard, and the heap keeps its pages until it is trimmed.
  const std::uint64_t twin = device_->id().is_cpu() ? lead_in_->twin_bytes() : 0;
  const auto without_twin = [&] { return std::max(anonymous_bytes(), twin) - twin; };
  phases_.after_passes = without_twin();
  lead_in_.reset();
  trainer_.reset();
  const std::uint64_t objects = object_bytes();
  shard_.reset();
  const std::uint64_t explained = std::min(object_bytes() + loaded_object_bytes_, objects);
  phases_.after_release = without_twin();
  phases_.after_trim = settled_anonymous_bytes();
  return {phases_, held_, objects - explained};
}

PassMemory RangeJob::memory_after(const PassResult& result) {
  const ResidentMemory::Peak resident = resident_.read_peak();
  MemoryFigures& figures = memory_.figures;
  figures.peak_bytes = result.memory.peak - result.bytes_before;
  memory_.footprint.host_bytes = resident.own_bytes;
  // The twin counts against the budget, but is no part of the shard.
  if (!lead_in_->has_twin()) figures.peak_rss_bytes = resident.bytes;
  if (device_memory_) {
    const DeviceUse use = device_memory_->use(result.memory);
    figures.device_peak_bytes =
        use.peak_bytes - std::min(use.peak_bytes, lead_in_->twin_bytes() + memory_.set_aside_bytes);
    figures.device_library_bytes = use.library_bytes;
    // The allocator keeps what it has reserved for the twin, and for a queued pass's second input.
    if (!figures.device_reserved_bytes || !(lead_in_->has_twin() || has_queued_))
      figures.device_reserved_bytes =
          use.reserved_bytes - std::min(use.reserved_bytes, memory_.set_aside_bytes);
    memory_.leaves_on_host = result.leaves_on_host;
  }
  return memory_;
}

}  // namespace shardprof
