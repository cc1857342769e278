#include "orchestrator/profile/joint_executor.hpp"

#include <fmt/format.h>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/cache.hpp"

namespace shardprof {
namespace {

constexpr int first_block = 2;

SharedBundle empty_bundle() {
  return std::make_shared<Bundle>(Bundle{{}, Segment::publish(1, {})});
}

int last_block(const LayerFolder& model) {
  int layer = model.size();
  while (layer > first_block && model.layer(layer).kind != "block") --layer;
  return layer;
}

/// The blocks of a smaller model that has those layers, and at least so many bytes in blocks.
///
/// llama.cpp tells a block's kind by its place, so each goes where the model has one of its shape.
/// Places that are left over keep the model's own. The last block stays last, as it does less.
std::vector<int> blocks_around(const std::set<int>& layers, std::uint64_t least_bytes,
                               const LayerFolder& model) {
  const int last = last_block(model);
  std::map<int, int> taken;  // by place
  const auto first_place_for = [&](int layer, int place) {
    while (taken.contains(place) || model.layer(place).shape != model.layer(layer).shape) ++place;
    return place;
  };
  for (const int layer : layers) {
    if (layer >= first_block && layer < last) taken[first_place_for(layer, first_block)] = layer;
  }
  int end = taken.empty() ? first_block : taken.rbegin()->first + 1;
  while (end < last && model.weights_bytes({first_block, end}) < least_bytes) ++end;
  end = first_place_for(last, end);
  std::vector<int> blocks;
  for (int place = first_block; place < end; ++place)
    blocks.push_back(taken.contains(place) ? taken[place] : place);
  blocks.push_back(last);
  return blocks;
}

std::uint64_t weights_with(const LayerFolder& model, const std::vector<int>& blocks) {
  std::uint64_t bytes =
      model.weights_bytes({1, model.size()}) - model.weights_bytes({first_block, model.size() - 1});
  for (const int block : blocks) bytes += model.layer(block).weights_bytes;
  return bytes;
}

std::uint64_t share_of(const Footprint& limit, const std::string& device) {
  return device == "cpu" ? limit.host_bytes : limit.device_bytes;
}

/// Compute buffers and the system need some too, and one process has no others to leave it to.
std::uint64_t room_for_model(const Budget& budget, const std::string& device) {
  return std::min(share_of(budget.largest_range, device),
                  share_of(budget.capacity, device) / 4 * 3);
}

msg::LoadTogether load_of(const LayerFolder& model, const std::vector<int>& blocks,
                          const std::string& device, const std::vector<Workload>& workloads) {
  msg::LoadTogether request{model.file(1), device, workloads};
  if (blocks != blocks_around({}, no_limit, model)) request.blocks = blocks;
  if (request.blocks.empty() && !model.manifest.gguf->is_header_only) return request;
  request.scratch = cache_folder();
  create_folder(request.scratch);
  check_disk(request.scratch, weights_with(model, blocks), "a part of the model",
             "make room, or lower --memory-budget");
  return request;
}

/// A process that holds some of the layers, and its latest pass under each workload.
struct Joint {
  struct Pass {
    std::uint64_t number = 0;
    bool timed = false;
    bool disturbed = false;
    msg::PassedTogether times;
  };

  std::unique_ptr<Worker> worker;
  std::size_t track = 0;
  std::vector<msg::Loaded> layers;
  double load_s = 0;
  std::map<std::size_t, Pass> latest;
  std::exception_ptr failure;  // which all its layers share
};

class JointWorker final : public RangeWorker {
 public:
  JointWorker(std::shared_ptr<Joint> joint, const LayerRange& range,
              std::vector<Workload> workloads, const LayerFolder& model, SweepLog& log)
      : joint_(std::move(joint)),
        range_(range),
        workloads_(std::move(workloads)),
        model_(model),
        log_(log),
        loaded_{.kv_bytes_per_token = 0} {
    loaded_.memory_bytes = loaded_.weights_bytes = model.weights_bytes(range);
    loaded_.seconds = joint_->load_s * range.size() / model.size();
    for (int layer = range.first; layer <= range.last; ++layer)
      has_experts_ = has_experts_ || model.layer(layer).experts;
    for (const msg::Loaded& layer : own(joint_->layers)) {
      *loaded_.kv_bytes_per_token += layer.kv_bytes_per_token.value();
      loaded_.state_bytes += layer.state_bytes;
      loaded_.compute_buffers.resize(layer.compute_buffers.size());
      for (std::size_t i = 0; i < layer.compute_buffers.size(); ++i) {
        if (layer.compute_buffers[i].bytes >= loaded_.compute_buffers[i].bytes)
          loaded_.compute_buffers[i] = layer.compute_buffers[i];
      }
    }
  }

  const msg::Loaded& loaded() const override { return loaded_; }

  PassOutcome pass(const msg::Pass& request) override {
    const Joint::Pass& whole = next_pass(request);
    const Workload& workload = workloads_.at(request.workload);
    const TensorSpec& output = model_.layer(range_.last).outputs.at(0);
    PassOutcome outcome{
        .led_in = true,
        .disturbed = whole.disturbed,
        .outputs = {{output.dtype, sizes_at(output, workload), bytes_at(output, workload)}},
        .published = request.publish ? empty_bundle() : nullptr};
    for (const double seconds : own(whole.times.seconds)) outcome.time.total_s += seconds;
    for (const double seconds : own(whole.times.experts_s)) {
      if (has_experts_) outcome.time.experts_s = outcome.time.experts_s.value_or(0) + seconds;
    }
    outcome.turn_s = outcome.time.total_s;
    for (const auto& [context, bytes, without_flash] : loaded_.compute_buffers) {
      if (context == in_whole_steps(workload.context) && without_flash == workload.without_flash)
        outcome.memory.figures.peak_bytes = bytes;
    }
    return outcome;
  }

  void begin_release() override {}
  std::optional<msg::Released> release() override { return std::nullopt; }

 private:
  template <typename Value>
  std::span<const Value> own(const std::vector<Value>& by_layer) const {
    if (std::ssize(by_layer) != model_.size())
      throw WorkerFailure("the worker's answer is damaged");
    return std::span(by_layer).subspan(range_.first - 1, range_.size());
  }

  const Joint::Pass& next_pass(const msg::Pass& request) {
    Joint::Pass& latest = joint_->latest[request.workload];
    std::uint64_t& seen = seen_[request.workload];
    if (joint_->failure) std::rethrow_exception(joint_->failure);
    if (seen == latest.number || (request.timed && !latest.timed)) {
      const int resumed = times_resumed();
      try {
        latest.times = log_.during(joint_->track, request.timed ? "pass" : "warm-up", [&] {
          return joint_->worker->ask(msg::PassTogether{request.workload, request.timed});
        });
      } catch (const WorkerFailure&) {
        joint_->failure = std::current_exception();
        throw;
      }
      ++latest.number;
      latest.timed = request.timed;
      latest.disturbed = times_resumed() != resumed;
    }
    seen = latest.number;
    return latest;
  }

  std::shared_ptr<Joint> joint_;
  LayerRange range_;
  std::vector<Workload> workloads_;
  const LayerFolder& model_;
  SweepLog& log_;
  msg::Loaded loaded_;
  bool has_experts_ = false;
  std::map<std::size_t, std::uint64_t> seen_;  // the number of the pass, by workload
};

class JointExecutor final : public Executor {
 public:
  JointExecutor(Spawner& spawner, const LayerFolder& model, std::string device,
                const std::vector<Job>& jobs, const SweepSettings& settings, SweepLog& log)
      : spawner_(spawner), model_(model), device_(std::move(device)), log_(log) {
    if (jobs.empty()) return;
    workloads_ = jobs.front().workloads();
    const Budget& budget = settings.budget;
    capacity_bytes_ = share_of(budget.capacity, device_);
    const std::uint64_t room = room_for_model(budget, device_);
    least_bytes_ = std::min(settings.evict_bytes, room / 2);
    whole_fits_ = bytes_with(all_blocks()) <= room;
    const bool shares_caches = model.layer(1).structure.has_value();
    if (whole_fits_ && (shares_caches || (settings.evict_bytes == 0 &&
                                          bytes_with(all_blocks()) <= settings.part_bytes))) {
      parts_.push_back({layers_of(jobs), all_blocks()});
      return;
    }
    for (const Job& job : jobs) {
      const std::set<int> layers = layers_of({job});
      if (part_with(job.range) == nullptr &&
          !extend_last_part(layers, std::min(room, settings.part_bytes)))
        parts_.push_back({layers, blocks_around(layers, least_bytes_, model_)});
    }
  }

  std::uint64_t expected_weights_bytes(const LayerRange& range) const override {
    return model_.weights_bytes(range);
  }
  bool can_join(const LayerRange& a, const LayerRange& b) const override {
    return part_with(a) == part_with(b);
  }
  void preload(const std::vector<LayerRange>& /*ranges*/) override {}
  SharedBundle make_up_outputs(int /*layer*/, const Workload& /*workload*/,
                               const Bundle& /*inputs*/) override {
    return nullptr;
  }
  /// The blocks that fill a part up do that.
  void evict(std::uint64_t /*bytes*/) override {}

  std::unique_ptr<RangeWorker> start(const LayerRange& range,
                                     const std::vector<Workload>& workloads,
                                     const Bundle& /*inputs*/) override {
    const Part& part = *part_with(range);
    if (failures_.contains(&part)) std::rethrow_exception(failures_.at(&part));
    std::shared_ptr<Joint> joint = live_.lock();
    try {
      if (joint && joint->failure) std::rethrow_exception(joint->failure);
      if (!joint) live_ = joint = load(part, workloads);
    } catch (const WorkerFailure&) {
      failures_[&part] = std::current_exception();
      throw;
    }
    return std::make_unique<JointWorker>(joint, range, workloads, model_, log_);
  }

 private:
  struct Part {
    std::set<int> layers;  // that it is to measure
    std::vector<int> blocks;
  };

  std::vector<int> all_blocks() const { return blocks_around({}, no_limit, model_); }

  const Part* part_with(const LayerRange& range) const {
    const std::set<int> layers = layers_of({{.range = range}});
    const auto found = std::ranges::find_if(
        parts_, [&](const Part& part) { return std::ranges::includes(part.layers, layers); });
    return found != parts_.end() ? &*found : nullptr;
  }

  bool extend_last_part(std::set<int> layers, std::uint64_t room_bytes) {
    if (parts_.empty()) return false;
    layers.insert(parts_.back().layers.begin(), parts_.back().layers.end());
    const std::vector<int> blocks = blocks_around(layers, least_bytes_, model_);
    if (blocks != parts_.back().blocks && bytes_with(blocks) > room_bytes) return false;
    parts_.back() = {layers, blocks};
    return true;
  }

  /// The worker keeps a cache for one user and one for several, with each kind of attention.
  std::uint64_t bytes_with(const std::vector<int>& blocks) const {
    std::uint64_t bytes = weights_with(model_, blocks);
    for (const int block : blocks) {
      std::map<std::pair<bool, bool>, std::uint64_t> caches;
      for (const Workload& workload : workloads_) {
        std::uint64_t& most = caches[{workload.without_flash, workload.batch > 1}];
        most = std::max(most, model_.layer(block).cache.value().bytes(workload));
      }
      for (const auto& [kind, most] : caches) bytes += most;
    }
    return bytes;
  }

  std::shared_ptr<Joint> load(const Part& part, const std::vector<Workload>& workloads) {
    if (const std::uint64_t bytes = bytes_with(part.blocks); bytes > capacity_bytes_) {
      throw OutOfMemory(
          fmt::format("llama.cpp runs it only beside the embedding, the head and the last block, "
                      "and those take "
                      "{} with their caches, but {} is available",
                      format_bytes(static_cast<double>(bytes)),
                      format_bytes(static_cast<double>(capacity_bytes_))));
    }
    msg::LoadTogether request = load_of(model_, part.blocks, device_, workloads);
    request.whole_fits = whole_fits_;
    auto joint = std::make_shared<Joint>();
    joint->worker = spawner_.start();
    joint->track =
        log_.add_track({*part.layers.begin(), *part.layers.rbegin()}, joint->worker->pid());
    const auto start = std::chrono::steady_clock::now();
    try {
      joint->layers =
          log_.during(joint->track, "load", [&] { return joint->worker->ask(request).layers; });
    } catch (const WorkerFailure& failure) {
      // That says nothing of any one layer, so none is recorded as failed.
      throw Error(failure.what() + std::string(!is_out_of_memory(failure.what()) ? ""
                                               : device_ == "cpu"
                                                   ? "; lower --memory-budget"
                                                   : "; lower --device-memory-budget"));
    }
    joint->load_s = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return joint;
  }

  Spawner& spawner_;
  const LayerFolder& model_;
  std::string device_;
  SweepLog& log_;
  std::vector<Workload> workloads_;
  std::uint64_t capacity_bytes_ = 0;
  std::uint64_t least_bytes_ = 0;
  bool whole_fits_ = false;
  std::vector<Part> parts_;
  std::weak_ptr<Joint> live_;
  std::map<const Part*, std::exception_ptr> failures_;
};

}  // namespace

std::map<int, SharedBundle> no_inputs(const LayerFolder& model) {
  const SharedBundle nothing = empty_bundle();
  std::map<int, SharedBundle> inputs;
  for (int layer = 1; layer <= model.size(); ++layer) inputs[layer] = nothing;
  return inputs;
}

msg::LoadTogether load_of_a_few_blocks(const LayerFolder& model, std::uint64_t least_bytes,
                                       const Budget& budget, const std::string& device,
                                       const std::vector<Workload>& workloads) {
  const std::uint64_t room = room_for_model(budget, device);
  const std::uint64_t whole_bytes = model.weights_bytes({1, model.size()});
  // The last block does less than the others, so it takes one more to stand for those.
  std::vector<int> blocks = blocks_around({first_block}, std::min(least_bytes, room / 4), model);
  if (whole_bytes <= std::min(2 * weights_with(model, blocks), room / 2))
    blocks = blocks_around({}, no_limit, model);
  msg::LoadTogether request = load_of(model, blocks, device, workloads);
  request.whole_fits = whole_bytes <= room;
  request.is_trial = true;
  return request;
}

std::unique_ptr<Executor> joint_executor(Spawner& spawner, const LayerFolder& model,
                                         const std::string& device, const std::vector<Job>& jobs,
                                         const SweepSettings& settings, SweepLog& log) {
  return std::make_unique<JointExecutor>(spawner, model, device, jobs, settings, log);
}

}  // namespace shardprof
