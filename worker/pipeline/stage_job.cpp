#include "worker/pipeline/stage_job.hpp"

#include <ATen/Parallel.h>

#include "worker/device/host_memory.hpp"
#include "worker/measure/passes.hpp"
#include "worker/tensors/bundle_io.hpp"
#include "worker/tensors/error_text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
StageJob::StageJob(const Runtime& runtime, const msg::LoadStage& request, const Segment& inputs)
    : runtime_(runtime),
      loaded_(request),
      is_first_(request.files.at(0).layer == 1),
      is_joined_(request.files.at(0).is_stage),
      input_memory_(inputs.map_read_only()),
      inputs_(unpack_bundle(request.inputs, input_memory_.bytes())),
      device_(open_device(request.device)) {
  if (!device_->id().is_cpu()) device_memory_.emplace(*device_);
  shard_ = load_onto(*device_, runtime_, request.files);
  for (const auto& files : request.later_stages)
    later_shards_.push_back(load_onto(*device_, runtime_, files));
  settled_resident_bytes();  // returns what loading has freed
  if (!shard_->keeps_usual_allocator()) keep_freed_memory();
}

void StageJob::connect(const msg::Connect& request, Channel other) {
  if (request.sends) {
    queues_.out.insert_or_assign(request.queue, QueueSender(std::move(other)));
  } else {
    queues_.in.insert_or_assign(request.queue, QueueReceiver(std::move(other)));
  }
}

at::Tensor varied(const at::Tensor& tensor, int number) {
  // So that none equals one that a queue could still hold.
  constexpr int period = 2 * queue_slots + 1;
  std::int64_t dim = tensor.dim() - 1;
  while (dim > 0 && tensor.size(dim) == 1) --dim;
  at::Tensor rotated = tensor.roll(number, dim);
  if (tensor.is_floating_point() || tensor.is_complex()) {
    constexpr double step = 1.0 / 32;  // which 16 bits still show
    return rotated.mul(1 - step * (number % period));
  }
  const bool rotates_enough = tensor.size(dim) >= period && !tensor.roll(1, dim).equal(tensor);
  if (rotates_enough || tensor.numel() == 0 || tensor.scalar_type() == at::kBool) return rotated;
  const at::Tensor wide = rotated.to(at::kLong);
  // Smaller indices are valid too.
  const std::int64_t least = std::min<std::int64_t>(wide.min().item<std::int64_t>(), 0);
  const std::int64_t count = wide.max().item<std::int64_t>() - least + 1;
  return wide.sub(least + number).remainder(count).add(least).to(tensor.scalar_type());
}

c10::IValue microbatch_of(const c10::IValue& inputs, std::optional<int> number) {
  return map_tensors(inputs, [&](const at::Tensor& tensor) {
    return tensor.dim() > 0 && number ? varied(tensor, *std::exchange(number, {})) : tensor.clone();
  });
}

msg::StreamedStages StageJob::stream(const msg::Stream& request, StageClocks clocks) {
  checked_.clear();
  outputs_.clear();
  try {
    if (request.train) return run_steps(request, clocks);
    return {{request.generate ? run_conversations(request, clocks)
                              : run_microbatches(request, clocks)}};
  } catch (const CutOff&) {
    return {};
  }
}

msg::StreamedStages StageJob::run_steps(const msg::Stream& request, StageClocks& clocks) {
  if (!steps_) {
    steps_.emplace(*device_, request, queues_,
                   [this](int number) { return microbatch_of(inputs_, number); });
    steps_->add_stage(*shard_, loaded_.files);
    for (std::size_t i = 0; i < later_shards_.size(); ++i)
      steps_->add_stage(*later_shards_[i], loaded_.later_stages[i]);
  }
  std::vector<msg::Streamed> stages(1 + later_shards_.size());
  for (int step = 0; step < request.warmups + request.timed; ++step) {
    if (step == request.warmups) {
      for (msg::Streamed& own : stages) own = {.trained = {.first = std::move(own.trained.first)}};
    }
    steps_->run(clocks, stages);
  }
  for (msg::Streamed& own : stages) read_memory(own);
  return {std::move(stages)};
}

msg::Streamed StageJob::run_microbatches(const msg::Stream& request, StageClocks& clocks) {
  const int first_checked = request.warmups + request.timed;
  msg::Streamed reply;
  std::chrono::steady_clock::time_point start;
  for (int number = 0; number < first_checked + request.checked; ++number) {
    // Varying one takes time, which is no part of the stage.
    const bool is_timed = number >= request.warmups && number <= first_checked;
    const std::optional<int> variant = is_timed ? std::nullopt : std::optional(number);
    const c10::IValue input =
        before() != nullptr ? before()->receive() : microbatch_of(inputs_, variant);
    const auto now = std::chrono::steady_clock::now();
    if (number == request.warmups) start = now;
    if (number == first_checked) {
      reply.period_s = std::chrono::duration<double>(now - start).count() / request.timed;
      read_memory(reply);
    }

    clocks.tick(request.stage);
    const PassResult result = timed_pass(*shard_, *device_, input);
    clocks.tick(request.stage);
    if (number >= request.warmups && number < first_checked) {
      reply.pass_s.push_back(result.time.total_s + result.time.entry_s);
    }

    if (number >= first_checked) checked_.push_back(variant);
    if (after() != nullptr) {
      after()->send(result.output);
    } else if (number >= first_checked) {
      outputs_.push_back(digest_of(result.output));
    }
    // Only now, as the output may be a view of the input.
    if (before() != nullptr) before()->release();
  }
  return reply;
}

namespace {

Workload room_for(const msg::Generate& schedule) {
  return Workload::decode(std::ssize(schedule.prompts), schedule.context);
}

}  // namespace

msg::Streamed StageJob::run_conversations(const msg::Stream& request, StageClocks& clocks) {
  KvCache& cache = *shard_->cache();
  if (!schedule_) cache.reserve({room_for(request.generate.value())}, device_->id());
  const msg::Generate& schedule = schedule_.emplace(request.generate.value());
  msg::Streamed reply;
  bool is_warming_up = true;
  std::uint64_t most_cache_bytes = 0;
  const auto pass = [&](const Turn& turn, const c10::IValue& input) {
    cache.seek(turn.user, turn.position);
    clocks.tick(request.stage);
    PassResult result = timed_pass(*shard_, *device_, input);
    clocks.tick(request.stage);
    if (turn.is_prefill()) {
      // A window in a cache that grows holds the whole prompt until the first new token.
      if (is_warming_up) most_cache_bytes = std::max(most_cache_bytes, cache.bytes());
      reply.generated.prefill_s.push_back(result.time.total_s + result.time.entry_s);
    } else if (turn.users == schedule.groups.at(0)) {
      reply.pass_s.push_back(result.time.total_s + result.time.entry_s);
    }
    return std::move(result.output);
  };
  Conversations conversations(schedule, is_first_, before(), after(), pass);
  for (int run = 0; run < request.warmups + request.timed; ++run) {
    if (run == request.warmups) reply = {};
    is_warming_up = run < request.warmups;
    conversations.run(request.tokens_in(run), reply.generated);
  }
  reply.cache_bytes = std::max(most_cache_bytes, cache.bytes());
  read_memory(reply);
  return reply;
}

void StageJob::read_memory(msg::Streamed& reply) {
  reply.peak_rss_bytes = ResidentMemory().read_peak().bytes;
  if (device_memory_) reply.reserved_bytes = device_memory_->use(device_->memory()).reserved_bytes;
  reply.driver = device_->driver_count();
}

msg::Chained StageJob::check_outputs(const msg::CheckOutputs& request,
                                     std::optional<Segment>& segment) {
  if (checked_.empty() && !schedule_) throw Error("there are no outputs to check");
  shard_.reset();
  std::optional<BundleReader> given;
  std::vector<c10::IValue> values;
  if (request.values) {
    given.emplace(Bundle{*request.values, std::move(segment.value())});
    values = given->fresh_value().toTupleRef().elements().vec();
  }
  std::string difference =
      schedule_ ? check_tokens(request, values) : check_microbatches(request, values);
  if (request.is_end) return {.difference = std::move(difference)};
  Bundle bundle = publish_bundle(c10::ivalue::Tuple::create(std::move(values)));
  segment = std::move(bundle.segment);
  return {.values = std::move(bundle.layout)};
}

void StageJob::for_each_layer(const msg::CheckOutputs& request,
                              const std::function<void(Shard&, Device&, bool)>& run) {
  // Others would round differently.
  for (const auto& [file, device_name, threads] : request.chain) {
    try {
      if (threads != at::get_num_threads()) at::set_num_threads(threads);
      const std::unique_ptr<Device> device = open_device(device_name);
      run(*load_onto(*device, runtime_, {file}), *device,
          request.is_end && file.layer == request.chain.back().file.layer);
    } catch (const std::exception& error) {
      throw Error(c10::str("in layer ", file.layer, ", ", cause_of(error)));
    }
  }
}

// Each turn is given the pipeline's tokens so far. If it picks the pipeline's next one every time,
// then left to itself it would have generated the same.
std::string StageJob::check_tokens(const msg::CheckOutputs& request,
                                   std::vector<c10::IValue>& values) {
  const std::vector<Turn> turns = turns_of(*schedule_, schedule_->tokens);
  while (values.size() < turns.size())
    values.emplace_back(ids_for(turns[values.size()], *schedule_, request.tokens));
  std::string found;
  for_each_layer(request, [&](Shard& layer, Device& device, bool is_last) {
    layer.cache()->reserve({room_for(*schedule_)}, device.id());
    for (std::size_t i = 0; i < turns.size() && found.empty(); ++i) {
      layer.cache()->seek(turns[i].user, turns[i].position);
      values[i] = timed_pass(layer, device, values[i]).output;
      if (!is_last) continue;
      const c10::IValue logits = std::exchange(values[i], {});
      found = find_other_token(turns[i], logits.toTensor(), *schedule_, request.tokens);
    }
  });
  return found;
}

std::string StageJob::check_microbatches(const msg::CheckOutputs& request,
                                         std::vector<c10::IValue>& values) {
  while (values.size() < checked_.size())
    values.push_back(microbatch_of(inputs_, checked_[values.size()]));
  for_each_layer(request, [&](Shard& layer, Device& device, bool /*is_last*/) {
    for (c10::IValue& value : values) value = timed_pass(layer, device, value).output;
  });
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const Digest& digest = outputs_[i];
    std::string gap = difference(digest, digest_of(values[i]), is_joined_);
    if (!gap.empty())
      return gap + "; a layer that draws random numbers or keeps state has that effect too";
    const auto is_void = [](const at::Tensor& part) { return part.isnan().all().item<bool>(); };
    if (!digest.elements.empty() && digest.elements[0].numel() > 0 &&
        std::ranges::all_of(digest.elements, is_void)) {
      return "both give only NaN, which shows nothing; profile on real --inputs";
    }
  }
  return "";
}

}  // namespace shardprof
