#include "orchestrator/verify/pipeline.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/stage_clocks.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/process/worker.hpp"

namespace shardprof {
namespace {

using Seconds = std::chrono::duration<double>;
using Clock = std::chrono::steady_clock;

/// Until the compiler has optimised a stage and its memory is paged in.
constexpr int slow_passes = 3;
/// So that one slot of each queue is checked twice.
constexpr int checked_microbatches = queue_slots + 1;

/// Children started while it lives inherit the CPUs, as OpenMP needs them to from their start.
class Pinned {
 public:
  explicit Pinned(const Cpus& cpus) { pin_to(cpus); }
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned() {
    try {
      pin_to(before_);
    } catch (...) {  // NOLINT(bugprone-empty-catch): this process only waits, wherever it runs
    }
  }

 private:
  Cpus before_ = allowed_cpus();
};

class Pipeline {
 public:
  Pipeline(const LayerFolder& model, const std::vector<PlacedStage>& stages,
           const PipelineOptions& options, Console& console)
      : model_(model),
        stages_(stages),
        options_(options),
        console_(console),
        clocks_(stages.size()) {}

  void start(const Bundle& inputs) {
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      show(fmt::format("loading stage {} of {}", i + 1, stages_.size()));
      in_stage(i, [&] { load(stages_[i], inputs); });
      if (i == 0) continue;
      const auto ends = Channel::connected_pair();
      in_stage(i - 1,
               [&] { workers_[i - 1]->ask(msg::Connect{msg::Side::after}, ends.first.fd()); });
      in_stage(i, [&] { workers_[i]->ask(msg::Connect{msg::Side::before}, ends.second.fd()); });
    }
  }

  std::vector<msg::Streamed> stream() {
    // A stage can be a full queue ahead of the next, and none may be timed while another is slow.
    const int warmups = slow_passes + queue_slots * static_cast<int>(stages_.size() - 1);
    microbatches_ = warmups + options_.timed_microbatches + checked_microbatches;
    std::vector<int> running;
    for (std::size_t i = 0; i < workers_.size(); ++i) {
      workers_[i]->post(msg::Stream{i, warmups, options_.timed_microbatches, checked_microbatches},
                        clocks_.fd());
      running.push_back(workers_[i]->fd());
    }
    last_progress_ = Clock::now();
    // The neighbours of a dead stage answer that they are cut off, and its own turn names the
    // cause.
    std::vector<msg::Streamed> replies(workers_.size());
    for (std::size_t left = workers_.size(); left > 0; --left) {
      const std::size_t i = wait_for_any(running, {.while_waiting = [&] { watch(); }}).value();
      running[i] = -1;
      in_stage(i, [&] { replies[i] = workers_[i]->collect<msg::Stream>(); });
    }
    if (std::ranges::any_of(replies, &msg::Streamed::cut_off)) {
      throw Error("a stage ended before the others had finished with it");
    }
    return replies;
  }

  std::string check_outputs() {
    show("checking the outputs");
    workers_.erase(workers_.begin(), workers_.end() - 1);
    msg::CheckOutputs request;
    for (const auto& [layers, place] : stages_) {
      for (msg::LayerFile& file : model_.files(layers)) {
        request.chain.push_back({std::move(file), place.device, place.threads});
      }
    }
    Worker& last = *workers_.back();
    last.multiply_timeout(static_cast<int>(stages_.size()) * (1 + checked_microbatches));
    try {
      return last.ask(request).text;
    } catch (const WorkerFailure& failure) {
      throw Error(std::string("cannot run the unsplit chain: ") + failure.what());
    }
  }

 private:
  std::string name_of(std::size_t stage) const {
    return fmt::format("stage {} ({})", stage + 1, to_string(stages_[stage].layers));
  }

  template <typename Step>
  void in_stage(std::size_t stage, const Step& step) const {
    try {
      step();
    } catch (const WorkerFailure& failure) {
      throw Error(name_of(stage) + " failed: " + failure.what());
    }
  }

  void load(const PlacedStage& stage, const Bundle& inputs) {
    const Pinned pinned(stage.place.cpus);
    Spawner spawner({.spawn = Spawn::exec,
                     .setup = {stage.place.threads, options_.libraries},
                     .patience = {Seconds(options_.timeout_s)}});
    workers_.push_back(spawner.start());
    workers_.back()->ask(
        msg::LoadStage{model_.files(stage.layers), stage.place.device, inputs.layout},
        inputs.segment.fd());
  }

  void show(const std::string& status) const {
    if (console_.style().terminal) console_.set_status(status);
  }

  /// Throws once no stage has started or ended a pass within the timeout.
  void watch() {
    std::uint64_t ticks = times_resumed();  // time spent suspended is no stage's fault
    std::string stuck = "the pipeline";
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      ticks += clocks_.ticks(i);
      if (clocks_.ticks(i) % 2 == 1) stuck = name_of(i);
    }
    if (std::exchange(ticks_, ticks) != ticks) {
      last_progress_ = Clock::now();
      show(
          fmt::format("microbatch {} of {}", clocks_.ticks(stages_.size() - 1) / 2, microbatches_));
    } else if (Clock::now() - last_progress_ > Seconds(options_.timeout_s)) {
      throw Error(fmt::format("{} timed out after {:g} s; if it is only slow, raise --timeout",
                              stuck, options_.timeout_s));
    }
  }

  const LayerFolder& model_;
  const std::vector<PlacedStage>& stages_;
  const PipelineOptions& options_;
  Console& console_;
  StageClocks clocks_;
  std::vector<std::unique_ptr<Worker>> workers_;
  int microbatches_ = 0;
  std::uint64_t ticks_ = 0;
  Clock::time_point last_progress_;
};

}  // namespace

PipelineRun run_pipeline(const LayerFolder& model, const Bundle& inputs,
                         const std::vector<PlacedStage>& stages, const PipelineOptions& options,
                         Console& console) {
  Pipeline pipeline(model, stages, options, console);
  pipeline.start(inputs);
  PipelineRun run{pipeline.stream(), checked_microbatches, pipeline.check_outputs()};
  console.clear_status();
  return run;
}

}  // namespace shardprof
