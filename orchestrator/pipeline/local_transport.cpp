#include <algorithm>
#include <fmt/format.h>
#include <unistd.h>

#include "common/shared_memory.hpp"
#include "orchestrator/base/disturbances.hpp"
#include "orchestrator/model/compiler.hpp"
#include "orchestrator/pipeline/transport.hpp"

namespace shardprof {
namespace {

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

Hardware find_hardware(const std::vector<Place>& places, Spawner& spawner) {
  Hardware hardware{cores_of(allowed_cpus()), cpu_quota()};
  for (const Place& place : places) {
    const std::string kind = device_kind(place.device);
    if (kind == "cpu" || hardware.accelerators.contains(kind)) continue;
    hardware.accelerators[kind] =
        spawner.start()->ask(msg::DescribeRuntime{place.device}).accelerator.value().count;
  }
  return hardware;
}

class LocalTransport final : public Transport {
 public:
  LocalTransport(double timeout_s, Console& console)
      : timeout_s_(timeout_s), console_(console), spawner_(options_for(Spawn::fork, {})) {}

  Transfers transfers() const override { return Transfers::free; }
  int queues_per_link() const override { return 1; }
  bool is_one_machine() const override { return true; }
  Spawner& spawner() override { return spawner_.value(); }

  std::vector<std::string> place(const Pipeline& pipeline,
                                 std::vector<PlacedStage>& stages) override {
    std::vector<Place> wanted;
    wanted.reserve(stages.size());
    for (const PlacedStage& stage : stages) {
      wanted.insert(wanted.end(), stage.ranks, {stage.place.device, stage.place.threads});
      warn_of_other_cpu(pipeline.scenario.profiles[stage.type], describe_machine().cpu, "here",
                        console_);
    }
    ranks_ = stages.front().ranks;
    const Placement placement = place_stages(wanted, find_hardware(wanted, spawner()),
                                             pipeline.takes_turns(), stages.front().ranks);
    if (placement.shares_cores) {
      console_.warning(
          "some threads share a physical core, which can make them slower than profiled");
    }
    double needed_bytes = 0;
    for (std::size_t i = 0; i < stages.size(); ++i) {
      const std::span own = std::span(placement.places).subspan(i * ranks_, ranks_);
      stages[i].place = own.front();
      stages[i].other_ranks.assign(own.begin() + 1, own.end());
      needed_bytes += stages[i].ranks * stages[i].resident_bytes;
    }
    return {placement.shortage,
            memory_shortage(needed_bytes, available_memory_bytes(), "this machine")};
  }

  std::vector<std::string> load(const ProfileSetup& setup,
                                std::vector<PlacedStage>& stages) override {
    std::set<std::string> devices;
    for (const PlacedStage& stage : stages) devices.insert(stage.place.device);
    for (const std::string& device : devices) compile_layers(setup.model, device, spawner());
    spawner_.reset();
    model_ = setup.model;
    stages_ = stages;
    disturbances_.emplace(allowed_cpus(), std::vector{::getpid()});
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      show(fmt::format("loading stage {} of {}", i + 1, stages_.size()));
      for (std::size_t rank = 0; rank < ranks_; ++rank) in_stage(i, [&] { start(i, rank, setup); });
    }
    return {};
  }

  std::vector<msg::Streamed> stream(const msg::Stream& request) override {
    stream_ = request;
    const std::size_t count = stages_.size();
    const std::set<msg::Queue> queues =
        clocks_ ? std::set<msg::Queue>() : queues_of(request, count);
    for (const msg::Queue& queue : queues) {
      for (std::size_t rank = 0; rank < ranks_; ++rank) connect(queue, rank);
    }
    // Each rank has a pipeline of its own, and only the first one's progress is watched.
    clocks_.emplace(count);
    const StageClocks unwatched(count);
    std::vector<int> running;
    for (std::size_t i = 0; i < workers_.size(); ++i) {
      workers_[i]->post(stream_for(request, i / ranks_, count),
                        (i % ranks_ == 0 ? *clocks_ : unwatched).fd());
      running.push_back(workers_[i]->fd());
    }
    stall_ = {};

    // The neighbours of a dead stage answer that they are cut off, and its own turn names the
    // cause.
    std::vector<msg::StreamedStages> replies(workers_.size());
    for (std::size_t left = workers_.size(); left > 0; --left) {
      const std::size_t i = wait_for_any(running, {.while_waiting = [&] { watch(); }}).value();
      running[i] = -1;
      in_stage(i / ranks_, [&] { replies[i] = workers_[i]->collect<msg::Stream>(); });
    }
    for (const auto& worker : workers_) worker->pause();
    return ranks_ == 1 ? by_stage(replies) : of_first_ranks(by_stage(replies));
  }

  std::vector<double> time_reference() override {
    std::vector<double> times;
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      in_stage(i, [&] { times.push_back(worker(i, 0).ask(msg::TimeReference{}).seconds); });
      worker(i, 0).pause();
    }
    return times;
  }

  std::string check_outputs(const msg::Tokens& tokens) override {
    show("checking the outputs");
    std::vector<Worker*> last;
    last.reserve(ranks_);
    for (std::size_t rank = 0; rank < ranks_; ++rank)
      last.push_back(&worker(stages_.size() - 1, rank));
    workers_.erase(workers_.begin(), workers_.end() - std::ssize(last));
    UniqueFd none;
    std::string difference =
        stream_.train ? ""
                      : run_unsplit_chain(last, model_, stages_, stream_, {.tokens = tokens}, none)
                            .difference;
    workers_.clear();  // their time counts as ours only once they are reaped
    console_.clear_status();

    int threads = 0;
    for (const PlacedStage& stage : stages_) threads += stage.ranks * stage.place.threads;
    threads = std::min(threads, static_cast<int>(allowed_cpus().size()));
    for (const std::string& warning :
         disturbances_->warnings({::getpid()}, threads, "verify again"))
      console_.warning(warning);
    return difference;
  }

 private:
  WorkerOptions options_for(Spawn spawn, msg::Setup setup) const {
    return {spawn,
            std::move(setup),
            {std::chrono::duration<double>(timeout_s_)},
            warnings_to(console_)};
  }

  std::string name_of(std::size_t stage) const { return stage_name(stage, stages_[stage].layers); }

  template <typename Work>
  void in_stage(std::size_t stage, const Work& step) const {
    try {
      step();
    } catch (const WorkerFailure& failure) {
      throw Error(name_of(stage) + " failed: " + failure.what());
    }
  }

  Worker& worker(std::size_t stage, std::size_t rank) const {
    return *workers_[stage * ranks_ + rank];
  }

  /// A stage has its first rank's times, and the memory of its largest.
  std::vector<msg::Streamed> of_first_ranks(const std::vector<msg::Streamed>& all) const {
    std::vector<msg::Streamed> stages;
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (i % ranks_ == 0) stages.push_back(all[i]);
      stages.back().peak_rss_bytes = std::max(stages.back().peak_rss_bytes, all[i].peak_rss_bytes);
    }
    return stages;
  }

  void start(std::size_t index, std::size_t rank, const ProfileSetup& setup) {
    PlacedStage stage = stages_[index];
    if (rank > 0) stage.place = stage.other_ranks[rank - 1];
    std::optional<PythonModel> python = setup.model.python();
    if (ranks_ > 1) {
      // NOLINTNEXTLINE(modernize-make-unique): it cannot be moved
      if (!meetings_) meetings_.reset(new StagingFolder(StagingFolder::temporary()));
      python.value().meeting = meetings_->path() / std::to_string(index);
      python->rank = static_cast<int>(rank);
    }
    const Pinned pinned(stage.place.cpus);
    // The libraries of another type's profile would be at that host's paths.
    Spawner own(options_for(Spawn::exec, {stage.place.threads, stages_.front().libraries}));
    own.run_in(python);
    workers_.push_back(own.start());
    workers_.back()->ask(stage.load_request(setup), setup.inputs.at(1)->segment.fd());
  }

  void connect(const msg::Queue& queue, std::size_t rank) {
    const auto ends = Channel::connected_pair();
    const std::size_t from = queue.from % stages_.size();
    const std::size_t to = queue.to % stages_.size();
    in_stage(from, [&] { worker(from, rank).ask(msg::Connect{true, queue}, ends.first.fd()); });
    in_stage(to, [&] { worker(to, rank).ask(msg::Connect{false, queue}, ends.second.fd()); });
  }

  void show(const std::string& status) const {
    if (console_.style().terminal) console_.set_status(status);
  }

  /// Throws once no stage has started or ended a pass within the timeout.
  void watch() {
    std::uint64_t ticks = 0;
    std::string stuck = "the pipeline";
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      ticks += clocks_->ticks(i);
      if (clocks_->ticks(i) % 2 == 1) stuck = name_of(i);
    }
    if (stall_.seconds_at(ticks) > timeout_s_) throw timed_out(stuck, timeout_s_);
    show(fmt::format("{} {} of {}", stream_.generate || stream_.train ? "pass" : "microbatch",
                     std::min(clocks_->ticks(stages_.size() - 1) / 2, passes_in(stream_)),
                     passes_in(stream_)));
  }

  double timeout_s_;
  Console& console_;
  std::optional<Spawner> spawner_;
  LayerFolder model_;
  std::vector<PlacedStage> stages_;
  std::optional<DisturbanceWatch> disturbances_;
  std::optional<StageClocks> clocks_;
  std::size_t ranks_ = 1;
  std::unique_ptr<StagingFolder> meetings_;
  std::vector<std::unique_ptr<Worker>> workers_;  // A stage's ranks follow each other.
  msg::Stream stream_;
  StallTimer stall_;
};

}  // namespace

std::unique_ptr<Transport> local_transport(const std::optional<Cpus>& cpus, double timeout_s,
                                           Console& console) {
  if (cpus) pin_to(*cpus);
  return std::make_unique<LocalTransport>(timeout_s, console);
}

}  // namespace shardprof
