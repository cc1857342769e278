#include "orchestrator/profile/process_executor.hpp"

#include <cmath>

#include "orchestrator/base/machine.hpp"
#include "orchestrator/base/signals.hpp"

namespace shardprof {
namespace {

/// A smaller model stays in a core's own cache from one pass to the next.
constexpr std::uint64_t cached_model_bytes = 1'000'000;

/// Runs `step`, and adds `context` to a layer's own complaint.
template <typename Work>
auto explained(const Worker& worker, const std::string& context, Work step) {
  try {
    return step();
  } catch (const WorkerFailure& failure) {
    if (worker.has_ended()) throw;
    const std::string cause = failure.what() + context;
    if (is_out_of_memory(cause)) throw OutOfMemory(cause);
    throw WorkerFailure(cause);
  }
}

void check_answer(std::initializer_list<double> seconds, bool is_whole = true) {
  const auto is_a_time = [](double value) { return std::isfinite(value) && value >= 0; };
  if (!is_whole || !std::ranges::all_of(seconds, is_a_time)) {
    throw WorkerFailure("the worker's answer is damaged");
  }
}

std::int64_t tokens_in(const std::vector<TensorInfo>& prompt,
                       const std::vector<TensorSpec>& specs) {
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const auto found = std::ranges::find(specs[i].dims, Dim{1, Workload::Axis::tokens});
    if (found != specs[i].dims.end()) return prompt.at(i).sizes.at(found - specs[i].dims.begin());
  }
  return prompt.at(0).sizes.at(1);
}

class ProcessWorker final : public LoopWorker {
 public:
  ProcessWorker(std::unique_ptr<Worker> worker, std::size_t track, const msg::Load& load,
                int inputs_fd, std::uint64_t context_bytes, SweepLog& log)
      : worker_(std::move(worker)),
        log_(log),
        track_(track),
        inputs_(" (input: " + to_string(load.inputs.tensors) + ")"),
        context_bytes_(context_bytes),
        backward_(load.workloads.at(0).kind == Workload::Kind::backward) {
    loaded_ = in_phase("load", "", [&] { return worker_->ask(load, inputs_fd); });
    check_answer({loaded_.seconds});
    worker_->pause();
  }

  const msg::Loaded& loaded() const override { return loaded_; }

  PassOutcome pass(const msg::Pass& request) override {
    const int resumed = times_resumed();
    const auto start = std::chrono::steady_clock::now();
    UniqueFd segment;
    const char* phase = !request.timed ? "warm-up" : backward_ ? "backward" : "pass";
    msg::Passed passed =
        in_phase(phase, inputs_, [&] { return worker_->ask(request, -1, &segment); });
    const PassParts parts = passed.time.parts.value_or(PassParts{});
    const QueuedTime queued = parts.queued.value_or(QueuedTime{});
    check_answer({passed.time.total_s, parts.copy_in_s, parts.compute_s, parts.copy_out_s,
                  queued.launch_s, queued.device_s},
                 !request.publish || passed.published);
    worker_->pause();
    passed.memory.footprint.device_bytes += context_bytes_;
    PassOutcome outcome{
        .time = passed.time,
        .memory = passed.memory,
        .led_in = passed.led_in,
        .turn_s = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
        .disturbed = times_resumed() != resumed,
        .inputs = std::move(passed.inputs),
        .outputs = std::move(passed.outputs),
        .backward_failure = std::move(passed.backward_failure),
        .first_prompt = passed.first_prompt};
    if (request.publish) {
      outcome.published = std::make_shared<Bundle>(
          Bundle{std::move(*passed.published), Segment::adopt(std::move(segment))});
    }
    return outcome;
  }

  void pin_to(const Cpus& cpus) override { pin_threads_of(worker_->pid(), cpus); }

  void begin_loop(const msg::Loop& request, const StageClocks& clocks) override {
    worker_->post(request, clocks.fd());
  }

  int fd() const override { return worker_->fd(); }

  double end_loop() override {
    const double seconds =
        explained(*worker_, inputs_, [&] { return worker_->collect<msg::Loop>(); }).seconds;
    check_answer({seconds});
    worker_->pause();
    return seconds;
  }

  void begin_release() override {
    if (!worker_->has_ended()) worker_->post(msg::Release{});
  }

  std::optional<msg::Released> release() override {
    if (worker_->has_ended()) return std::nullopt;
    return in_phase("release", "", [&] { return worker_->collect<msg::Release>(); });
  }

 private:
  template <typename Work>
  std::invoke_result_t<Work> in_phase(const char* phase, const std::string& context,
                                      const Work& step) {
    return log_.during(track_, phase, [&] { return explained(*worker_, context, step); });
  }

  std::unique_ptr<Worker> worker_;
  SweepLog& log_;
  std::size_t track_;
  msg::Loaded loaded_;
  std::string inputs_;
  std::uint64_t context_bytes_;
  bool backward_;
};

}  // namespace

ProcessExecutor::ProcessExecutor(Spawner& spawner, const LayerFolder& model, std::string device,
                                 std::uint64_t context_bytes, SweepLog& log)
    : spawner_(spawner),
      model_(model),
      device_(std::move(device)),
      context_bytes_(context_bytes),
      log_(log),
      fills_caches_(expected_weights_bytes({1, model.size()}) > cached_model_bytes) {}

std::uint64_t ProcessExecutor::expected_weights_bytes(const LayerRange& range) const {
  return model_.weights_bytes(range);
}

std::vector<std::string> ProcessExecutor::describe_work(const std::vector<int>& layers) {
  // Reading a layer's code takes one core, so several workers share the layers.
  constexpr std::size_t least_each = 8;
  const std::size_t most = default_threads(allowed_cpus());
  const std::size_t each = std::max(least_each, (layers.size() + most - 1) / most);
  std::vector<std::unique_ptr<Worker>> workers;
  for (std::size_t first = 0; first < layers.size(); first += each) {
    msg::HashComputations request;
    for (std::size_t i = first; i < std::min(first + each, layers.size()); ++i)
      request.paths.push_back(model_.file(layers[i]));
    workers.emplace_back(spawner_.start())->post(request);
  }
  std::vector<std::string> texts;
  for (const auto& worker : workers) {
    for (const std::string& hash : worker->collect<msg::HashComputations>().texts) {
      const LayerInfo& layer = model_.layer(layers.at(texts.size()));
      // With no manifest, even the bytes of its weights are only a guess from the file's size.
      texts.push_back(hash.empty() || layer.outputs.empty() ? hash : described_work(layer) + hash);
    }
  }
  return texts;
}

msg::Load ProcessExecutor::load_of(const LayerRange& range, const std::vector<Workload>& workloads,
                                   const Bundle& inputs) const {
  return {.files = model_.files(range),
          .device = device_,
          .inputs = inputs.layout,
          .has_neighbours = fills_caches_ && range.size() == 1 && model_.size() > 1,
          .workloads = workloads,
          .is_last = range.last == model_.size()};
}

std::unique_ptr<LoopWorker> ProcessExecutor::start_looping(const LayerRange& range,
                                                           const std::vector<Workload>& workloads,
                                                           const Bundle& inputs) {
  Preloaded ready;
  if (auto found = preloaded_.extract(range)) {
    ready = std::move(found.mapped());
    if (ready.failure) std::rethrow_exception(ready.failure);
  } else {
    ready.worker = spawner_.start();
    ready.track = log_.add_track(range, ready.worker->pid());
  }
  return std::make_unique<ProcessWorker>(std::move(ready.worker), ready.track,
                                         load_of(range, workloads, inputs), inputs.segment.fd(),
                                         context_bytes_, log_);
}

void ProcessExecutor::preload(const std::vector<LayerRange>& ranges) {
  preloaded_.clear();
  const auto attempt = [&](const LayerRange& range, const std::function<void(Preloaded&)>& step) {
    Preloaded& one = preloaded_[range];
    try {
      if (!one.failure) step(one);
    } catch (const WorkerFailure&) {
      one.failure = std::current_exception();
    }
  };
  const std::size_t at_once = default_threads(allowed_cpus());
  for (std::size_t i = 0; i < ranges.size() + at_once; ++i) {
    if (i < ranges.size()) {
      attempt(ranges[i], [&](Preloaded& one) {
        one.worker = spawner_.start();
        one.track = log_.add_track(ranges[i], one.worker->pid());
        one.worker->post(msg::Preload{model_.files(ranges[i])});
      });
    }
    if (i < at_once) continue;
    attempt(ranges[i - at_once], [&](Preloaded& one) {
      log_.during(one.track, "load", [&] {
        return explained(*one.worker, "", [&] { return one.worker->collect<msg::Preload>(); });
      });
    });
  }
}

SharedBundle ProcessExecutor::make_up_outputs(int layer, const Workload& workload,
                                              const Bundle& inputs) {
  const std::vector<TensorSpec>& specs = model_.layer(layer).outputs;
  if (specs.empty()) return nullptr;
  const Workload whole =
      workload.generates()
          ? Workload::prefill(tokens_in(inputs.layout.tensors, model_.layer(layer).inputs))
          : workload;
  UniqueFd segment;
  msg::MadeInputs made = spawner_.start()->ask(msg::MakeUpOutputs{specs, whole}, -1, &segment);
  return std::make_shared<Bundle>(
      Bundle{std::move(made.layout), Segment::adopt(std::move(segment))});
}

void ProcessExecutor::evict(std::uint64_t bytes) {
  if (bytes == 0) evictor_.reset();
  while (bytes > 0) {
    const bool is_new = !evictor_;
    try {
      if (is_new) evictor_ = spawner_.start();
      evictor_->ask(msg::Evict{device_, bytes});
      return evictor_->pause();
    } catch (const WorkerFailure& failure) {
      if (is_new)
        throw Error(std::string("cannot clear the caches for --distinct: ") + failure.what());
      evictor_.reset();  // the kernel may have ended it for another worker's memory
    }
  }
}

msg::Inspected ProcessExecutor::inspect(const LayerRange& range, const Workload& workload,
                                        const Bundle& inputs, bool operators, bool tensors) {
  constexpr int most_steps = 13;  // two loads, nine passes, and two that fill a cache
  const std::unique_ptr<Worker> worker = spawner_.start();
  worker->multiply_timeout(most_steps);
  const std::size_t track = log_.add_track(range, worker->pid());
  msg::Inspected found = log_.during(track, "inspect", [&] {
    return worker->ask(msg::Inspect{load_of(range, {workload}, inputs), operators, tensors},
                       inputs.segment.fd());
  });
  log_.add_events(track, found.events);
  return found;
}

}  // namespace shardprof
