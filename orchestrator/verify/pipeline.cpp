#include "orchestrator/verify/pipeline.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/stage_clocks.hpp"

namespace shardprof {
namespace {

using Seconds = std::chrono::duration<double>;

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
    msg::Stream request = stream_through(stages_.size() - 1, options_.timed_microbatches);
    microbatches_ = microbatches_in(request);
    std::vector<int> running;
    for (std::size_t i = 0; i < workers_.size(); ++i) {
      request.stage = i;
      workers_[i]->post(request, clocks_.fd());
      running.push_back(workers_[i]->fd());
    }
    standstill_ = {};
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

  std::string check() {
    show("checking the outputs");
    workers_.erase(workers_.begin(), workers_.end() - 1);
    return check_outputs(*workers_.back(), model_, stages_, msg::Rounding::alike);
  }

 private:
  std::string name_of(std::size_t stage) const { return stage_name(stage, stages_[stage].layers); }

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
    std::uint64_t ticks = 0;
    std::string stuck = "the pipeline";
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      ticks += clocks_.ticks(i);
      if (clocks_.ticks(i) % 2 == 1) stuck = name_of(i);
    }
    if (standstill_.seconds_at(ticks) > options_.timeout_s)
      throw timed_out(stuck, options_.timeout_s);
    show(fmt::format("microbatch {} of {}", clocks_.ticks(stages_.size() - 1) / 2, microbatches_));
  }

  const LayerFolder& model_;
  const std::vector<PlacedStage>& stages_;
  const PipelineOptions& options_;
  Console& console_;
  StageClocks clocks_;
  std::vector<std::unique_ptr<Worker>> workers_;
  int microbatches_ = 0;
  Standstill standstill_;
};

}  // namespace

PipelineRun run_pipeline(const LayerFolder& model, const Bundle& inputs,
                         const std::vector<PlacedStage>& stages, const PipelineOptions& options,
                         Console& console) {
  Pipeline pipeline(model, stages, options, console);
  pipeline.start(inputs);
  PipelineRun run{pipeline.stream(), pipeline.check()};
  console.clear_status();
  return run;
}

}  // namespace shardprof
