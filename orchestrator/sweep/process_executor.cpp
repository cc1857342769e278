#include "orchestrator/sweep/process_executor.hpp"

#include <cmath>

#include "orchestrator/io/signals.hpp"
#include "orchestrator/results/distinct_weights.hpp"

namespace shardprof {
namespace {

/// A smaller model stays in a core's own cache from one pass to the next.
constexpr std::uint64_t cached_model_bytes = 1'000'000;

/// Runs `step`, and adds `context` to a layer's own complaint.
template <typename Step>
auto explained(const Worker& worker, const std::string& context, Step step) {
  try {
    return step();
  } catch (const WorkerFailure& failure) {
    if (worker.has_ended()) throw;
    // TorchScript keeps only the text of what an operator throws.
    const std::string cause = failure.what() + context;
    for (const char* sign : {"out of memory", "_STATUS_ALLOC_FAILED"}) {
      if (cause.find(sign) != std::string::npos) throw OutOfMemory(cause);
    }
    throw WorkerFailure(cause);
  }
}

void check_answer(std::initializer_list<double> seconds, bool is_whole = true) {
  const auto is_a_time = [](double value) { return std::isfinite(value) && value >= 0; };
  if (!is_whole || !std::ranges::all_of(seconds, is_a_time)) {
    throw WorkerFailure("the worker's answer is damaged");
  }
}

class ProcessWorker final : public RangeWorker {
 public:
  ProcessWorker(std::unique_ptr<Worker> worker, const msg::Load& load, int inputs_fd,
                std::uint64_t context_bytes)
      : worker_(std::move(worker)),
        loaded_(explained(*worker_, "", [&] { return worker_->ask(load, inputs_fd); })),
        inputs_(" (input: " + to_string(load.inputs.tensors) + ")"),
        context_bytes_(context_bytes) {
    check_answer({loaded_.seconds});
    worker_->pause();
  }

  const msg::Loaded& loaded() const override { return loaded_; }

  PassOutcome pass(const msg::Pass& request) override {
    const int resumed = times_resumed();
    const auto start = std::chrono::steady_clock::now();
    UniqueFd segment;
    msg::Passed passed =
        explained(*worker_, inputs_, [&] { return worker_->ask(request, -1, &segment); });
    const PassParts parts = passed.time.parts.value_or(PassParts{});
    check_answer({passed.time.total_s, parts.copy_in_s, parts.compute_s, parts.copy_out_s},
                 !request.publish || passed.published);
    worker_->pause();
    passed.memory.footprint.device_bytes += context_bytes_;
    PassOutcome outcome{
        .time = passed.time,
        .memory = passed.memory,
        .led_in = passed.led_in,
        .turn_s = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
        .disturbed = times_resumed() != resumed,
        .outputs = std::move(passed.outputs)};
    if (request.publish) {
      outcome.published = std::make_shared<Bundle>(
          Bundle{std::move(*passed.published), Segment::adopt(std::move(segment))});
    }
    return outcome;
  }

 private:
  std::unique_ptr<Worker> worker_;
  msg::Loaded loaded_;
  std::string inputs_;
  std::uint64_t context_bytes_;
};

}  // namespace

ProcessExecutor::ProcessExecutor(Spawner& spawner, const LayerFolder& model, std::string device,
                                 std::uint64_t context_bytes)
    : spawner_(spawner),
      model_(model),
      device_(std::move(device)),
      context_bytes_(context_bytes),
      fills_caches_(expected_weights_bytes({1, model.size()}) > cached_model_bytes) {}

std::uint64_t ProcessExecutor::expected_weights_bytes(const LayerRange& range) const {
  DistinctWeights weights;
  for (int layer = range.first; layer <= range.last; ++layer) {
    weights.add(model_.layer(layer).weights_bytes, model_.layer(layer).shared_weights);
  }
  return weights.bytes();
}

std::unique_ptr<RangeWorker> ProcessExecutor::start(const LayerRange& range, const Bundle& inputs) {
  const msg::Load load{.files = model_.files(range),
                       .device = device_,
                       .inputs = inputs.layout,
                       .has_neighbours = fills_caches_ && range.size() < model_.size()};
  return std::make_unique<ProcessWorker>(spawner_.start(), load, inputs.segment.fd(),
                                         context_bytes_);
}

}  // namespace shardprof
