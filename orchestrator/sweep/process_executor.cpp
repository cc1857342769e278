#include "orchestrator/sweep/process_executor.hpp"

#include <cmath>

#include "orchestrator/io/signals.hpp"
#include "orchestrator/model/distinct_weights.hpp"

namespace shardprof {
namespace {

/// Runs `step`, and adds to a layer's own complaint what the layer was given.
template <typename Step>
auto given(const std::string& inputs, const Worker& worker, Step step) {
  try {
    return step();
  } catch (const WorkerFailure& failure) {
    if (worker.has_ended()) throw;
    throw WorkerFailure(std::string(failure.what()) + " (input: " + inputs + ")");
  }
}

class ProcessWorker final : public RangeWorker {
 public:
  ProcessWorker(std::unique_ptr<Worker> worker, const msg::Load& load, int inputs_fd)
      : worker_(std::move(worker)),
        loaded_(worker_->ask(load, inputs_fd)),
        inputs_(to_string(load.inputs.tensors)) {
    worker_->pause();
  }

  ShardMemory memory() const override { return {loaded_.memory_bytes, loaded_.weights_bytes}; }

  PassOutcome pass(bool timed, bool publish) override {
    const int resumed = times_resumed();
    UniqueFd segment;
    msg::Passed passed = given(
        inputs_, *worker_, [&] { return worker_->ask(msg::Pass{timed, publish}, -1, &segment); });
    if (!std::isfinite(passed.seconds) || passed.seconds < 0 || (publish && !passed.published)) {
      throw WorkerFailure("the worker's answer is damaged");
    }
    PassOutcome outcome{.seconds = passed.seconds,
                        .disturbed = times_resumed() != resumed,
                        .footprint_bytes = passed.footprint_bytes,
                        .outputs = std::move(passed.outputs)};
    if (publish) {
      outcome.published = std::make_shared<Bundle>(
          Bundle{std::move(*passed.published), Segment::adopt(std::move(segment))});
    }
    worker_->pause();
    return outcome;
  }

 private:
  std::unique_ptr<Worker> worker_;
  msg::Loaded loaded_;
  std::string inputs_;
};

}  // namespace

ProcessExecutor::ProcessExecutor(Spawner& spawner, const LayerFolder& model, std::string device)
    : spawner_(spawner), model_(model), device_(std::move(device)) {}

std::uint64_t ProcessExecutor::expected_weights_bytes(const LayerRange& range) const {
  DistinctWeights weights;
  for (int layer = range.first; layer <= range.last; ++layer) {
    weights.add(model_.layer(layer).weights_bytes, model_.layer(layer).shared_weights);
  }
  return weights.bytes();
}

std::unique_ptr<RangeWorker> ProcessExecutor::start(const LayerRange& range, const Bundle& inputs) {
  msg::Load load{.device = device_, .inputs = inputs.layout};
  for (int layer = range.first; layer <= range.last; ++layer) {
    load.files.push_back({layer, model_.file(layer), model_.layer(layer).shared_weights});
  }
  return std::make_unique<ProcessWorker>(spawner_.start(), load, inputs.segment.fd());
}

}  // namespace shardprof
