#include "orchestrator/profile/sweep.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <list>

#include "orchestrator/base/units.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/profile/turns.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {

namespace {

/// The layer to time again in each later group, given the finished jobs of the first: the one that
/// takes the least memory among those that are not unusually short. Null if all are ranges.
const Job* choose_reference(const std::vector<Job*>& finished) {
  std::vector<const Job*> layers;
  std::vector<double> times_s;
  for (const Job* job : finished) {
    if (job->range.size() > 1 || !job->latest_time_s()) continue;
    layers.push_back(job);
    times_s.push_back(*job->latest_time_s());
  }
  if (layers.empty()) return nullptr;
  const double usual_s = summarise(times_s).p50;
  return std::ranges::min(layers, {}, [&](const Job* job) {
    return std::pair(*job->latest_time_s() < usual_s / 2,
                     job->loaded.weights_bytes + job->memory.figures.peak_bytes.value_or(0) +
                         total_bytes(job->inputs));
  });
}

using State = Job::State;

/// Where the reference finds no room in a group, it runs after it, for at least this long.
constexpr std::size_t lone_reference_samples = 10;
constexpr double lone_reference_s = 0.05;

struct LiveJob {
  Job* job = nullptr;
  std::unique_ptr<RangeWorker> worker;
};

class Sweep {
 public:
  Sweep(std::vector<Job>& jobs, std::map<int, SharedBundle> inputs, const SweepSettings& settings,
        Executor& executor, SweepObserver& observer)
      : jobs_(jobs),
        inputs_(std::move(inputs), settings.stand_ins),
        rule_(settings.rule),
        budget_(settings.budget),
        evict_bytes_(settings.evict_bytes),
        cache_bytes_(settings.cache_bytes),
        executor_(executor),
        observer_(observer) {
    for (const Job& job : jobs) last_start_ = std::max(last_start_, job.range.first);
    for (const auto& [layer, stand_in] : settings.stand_ins) ++copies_[stand_in];
  }

  void run() {
    while (has_waiting()) {
      begin_group();
      fill_group();
      preload({});
      sample_group();
      group_.clear();
      if (!finished_.empty() && (groups_ > 0 || has_waiting())) measure_drift();
    }
  }

 private:
  bool has_waiting() const { return std::ranges::count(jobs_, State::waiting, &Job::state) > 0; }
  bool is_reference(const Job& job) const { return reference_ && &job == &*reference_; }

  void begin_group() {
    std::vector<int> starts;
    for (const Job& job : jobs_) {
      if (job.state == State::waiting) starts.push_back(job.range.first);
    }
    if (reference_) {
      starts.push_back(reference_->range.first);
      reference_->samples = {};
      reference_->older_samples = 0;
    }
    inputs_.keep_for(starts);
    finished_.clear();
    warming_s_ = timing_s_ = 0;
  }

  void fill_group() {
    for (Job& job : jobs_) {
      if (job.state != State::waiting || refuse_if_too_large(job)) continue;
      const bool is_first = group_.empty();
      if (!is_first && !has_room_for(job)) return;
      if (!is_first && !preloaded_.contains(job.range)) preload_from(job);
      if (evict_bytes_ > 0 && solitary_.contains(&job)) executor_.evict(0);
      if (!try_to_admit(job)) return;
      if (is_first && !group_.empty() && has_reference() && has_room_for(*reference_) &&
          !try_to_admit(*reference_)) {
        return;
      }
    }
  }

  /// Loading takes one core, so the next layers load together, as far as each surely has room.
  void preload_from(const Job& first) {
    constexpr std::size_t most_at_once = 32;  // so that progress shows
    std::vector<LayerRange> ranges;
    Footprint needed = held();
    for (const Job& job : std::span(jobs_).subspan(&first - jobs_.data())) {
      if (job.state != State::waiting) continue;
      const std::uint64_t weights = executor_.expected_weights_bytes(job.range);
      needed = needed + Footprint{weights, weights} + largest_pass_;
      if (job.range.size() > 1 || solitary_.contains(&job) || ranges.size() == most_at_once ||
          !fits(needed + needed, budget_.memory) || !budget_.holds(weights) ||
          group_.size() + ranges.size() + 1 >= budget_.most_workers ||
          std::ranges::count(ranges, job.range) > 0) {
        break;
      }
      ranges.push_back(job.range);
    }
    if (ranges.size() < 2) return;
    observer_.starting({SweepAction::Kind::load, {ranges.front().first, ranges.back().last}});
    preload(ranges);
  }

  void preload(const std::vector<LayerRange>& ranges) {
    preloaded_ = {ranges.begin(), ranges.end()};
    executor_.preload(ranges);
  }

  /// False if the group should take no more.
  bool try_to_admit(Job& job) {
    return guarded([&] { admit(job); }) && !shed_while_over_budget();
  }

  /// Layers are equal if their code and their tensors are. Passes that are counted need no pools.
  std::vector<Turns::Member> members() {
    std::vector<Turns::Member> all;
    std::map<std::string, std::vector<std::size_t>> alike;
    for (const LiveJob& live : group_) {
      const Job& job = *live.job;
      if (job.as_layer && !job.as_range && !is_reference(job) && !rule_.iterations) {
        alike[fmt::format("{} {} {}", to_string(job.inputs), to_string(job.outputs),
                          job.loaded.weights_bytes)]
            .push_back(all.size());
      }
      const int copies = job.as_layer ? copies_[job.range.first] : 0;
      all.push_back({live.job, "", is_reference(job) ? 0 : 1 + copies});
    }
    std::vector<int> layers;
    std::vector<Turns::Member*> asked;
    for (const auto& [tensors, places] : alike) {
      for (const std::size_t place : places) {
        if (places.size() < 2) break;
        layers.push_back(all[place].job->range.first);
        asked.emplace_back(&all[place])->work = tensors;
      }
    }
    std::vector<std::string> works(layers.size());
    try {
      works = executor_.describe_work(layers);
    } catch (const WorkerFailure&) {  // NOLINT(bugprone-empty-catch): each is measured by itself
    }
    for (std::size_t i = 0; i < asked.size(); ++i)
      asked[i]->work = works.at(i).empty() ? "" : asked[i]->work + works[i];
    return all;
  }

  /// Warm-up has rounds of its own, so that all the timed passes of a round see the same machine.
  void sample_group() {
    Turns turns(members(), rule_, 2 * cache_bytes_);
    if (rule_.warmup_passes == 0) {
      // The pass that admitted each job was timed, so those were the first round.
      turns.end_turn(0, timing_s_);
      turns.end_round();
    }
    while (std::ranges::any_of(group_, [&](const LiveJob& m) { return !is_reference(*m.job); })) {
      if (!turns.is_warm()) {
        warm_up(turns);
      } else if (const std::vector<std::size_t> round = turns.next_round(); round.empty()) {
        turns.share_samples();
        std::map<const Job*, RangeWorker*> layers;
        for (const LiveJob& live : group_) {
          if (live.job->as_layer && !is_reference(*live.job)) layers[live.job] = live.worker.get();
        }
        observer_.sampled(layers);
        retire([](const Job& /*job*/) { return true; });
      } else {
        for (const std::size_t workload : round) take_turn(turns, workload);
        turns.end_round();
        retire([&](const Job& job) { return job.is_full(rule_) && !turns.is_pooled(job); });
      }
      turns.review();
    }
  }

  /// The main workload warms the code up, so one untimed pass of each further one is enough.
  void warm_up(Turns& turns) {
    std::size_t count = 1;
    for (const LiveJob& live : group_) count = std::max(count, live.job->others.size() + 1);
    for (std::size_t place = 1; place <= count; ++place)
      run_passes(turns.to_warm_up(place % count), place % count);
    turns.end_warm_up();
  }

  /// A workload goes through all its jobs before the next does, as it would through a stage.
  void take_turn(Turns& turns, std::size_t workload) {
    const std::vector<Job*> jobs = turns.begin_turn(workload);
    if (!jobs.empty()) evict();
    timing_s_ = 0;
    run_passes(jobs, workload);
    turns.end_turn(workload, timing_s_);
  }

  void run_passes(const std::vector<Job*>& jobs, std::size_t workload) {
    for (Job* job : jobs) {
      if (job->state != State::running) continue;
      LiveJob& live = *std::ranges::find(group_, job, &LiveJob::job);
      guarded([&] { workload == 0 ? pass(live, false) : pass_other(live, workload - 1); });
      shed_while_over_budget();
    }
  }

  /// A job that needs all the memory is far larger than the caches.
  void evict() {
    if (evict_bytes_ > 0 && !group_.empty() && !solitary_.contains(group_.front().job))
      executor_.evict(evict_bytes_);
  }

  /// Not before a round's end: the last samples must follow the same work as the others.
  void retire(const std::function<bool(const Job&)>& is_done) {
    const auto retires = [&](const LiveJob& live) {
      return !is_reference(*live.job) && is_done(*live.job);
    };
    for (const LiveJob& live : group_) {
      if (retires(live)) live.worker->begin_release();
    }
    group_.remove_if([&](const LiveJob& live) {
      Job& job = *live.job;
      if (!retires(live)) return false;
      release(live);
      job.state = State::done;
      finished_.push_back(&job);
      observer_.finished(job);
      return true;
    });
  }

  /// A row is good without what this adds to it. If the fault is wider, the next pass meets it.
  static void release(const LiveJob& live) {
    try {
      live.job->released = live.worker->release();
    } catch (const WorkerFailure&) {
      live.job->released.reset();
    }
  }

  bool has_reference() const { return reference_ && reference_->state != State::failed; }

  void measure_drift() {
    ++groups_;
    if (!reference_) {
      const int layer = finished_.front()->range.first;
      const Job* chosen = choose_reference(finished_);
      reference_ = chosen != nullptr
                       ? *chosen
                       : Job{.range = {layer, layer}, .workload = finished_.front()->workload};
      reference_->others.clear();
      reference_->pooled.reset();
    }
    if (has_reference() && !reference_->latest_time_s() && try_to_admit(*reference_)) {
      const std::vector<double>& samples = reference_->samples.total_s;
      timing_s_ = 0;
      while (!group_.empty() && !is_full(samples.size(), rule_) &&
             (samples.size() < lone_reference_samples || timing_s_ < lone_reference_s)) {
        if (reference_->warm) evict();
        run_passes({&*reference_}, 0);
      }
      group_.clear();
    }
    if (!has_reference() || !reference_->latest_time_s()) return;
    const Group group{groups_, reference_->range.first, *reference_->latest_time_s()};
    for (Job* job : finished_) {
      job->group = group;
      observer_.measured(*job);
    }
  }

  void admit(Job& job) {
    const int first = job.range.first;
    const SharedBundle inputs = inputs_.make(first, [&](int layer, const Bundle& given) {
      begin(job, {SweepAction::Kind::feed, {layer, layer}});
      return too_large_.contains(layer) ||
                     !budget_.holds(executor_.expected_weights_bytes({layer, layer}))
                 ? executor_.make_up_outputs(layer, job.workload, given)
                 : outputs_of(layer, job.workload, given, executor_);
    });
    if (!inputs) {
      job.state = State::blocked;
      return;
    }
    begin(job, {SweepAction::Kind::load, job.range});
    LiveJob& live =
        group_.emplace_back(LiveJob{&job, executor_.start(job.range, job.workloads(), *inputs)});
    job.start(live.worker->loaded(), inputs->layout.tensors);
    job.warm = rule_.warmup_passes == 0;
    for (Series& series : job.others) series.warm = job.warm;
    pass(live, job.range.size() == 1 && first < last_start_ && !inputs_.has(first + 1) &&
                   !is_reference(job));
  }

  void pass(LiveJob& live, bool publish) {
    Job& job = *live.job;
    const bool timed = job.warm && !is_full(job.samples.total_s.size(), rule_);
    begin(job, {timed ? SweepAction::Kind::time : SweepAction::Kind::warm_up, job.range,
                job.last_turn_s});
    PassOutcome outcome = live.worker->pass({timed, publish, rule_.warmup_passes != 0});
    if (publish) inputs_.put(job.range.last + 1, std::move(outcome.published));
    const bool disturbed = outcome.disturbed;
    if (!disturbed) (timed ? timing_s_ : warming_s_) += outcome.turn_s;
    job.add_pass(std::move(outcome), timed);
    job.warm = job.warm || is_warm(job.warmups_s, warming_s_, rule_);
    note_footprint(job);
    if (timed && !disturbed && !is_reference(job)) observer_.measured(job);
  }

  void pass_other(LiveJob& live, std::size_t index) {
    Job& job = *live.job;
    Series& series = job.others[index];
    const bool timed = series.warm;
    begin(job, {timed ? SweepAction::Kind::time : SweepAction::Kind::warm_up, job.range,
                series.last_turn_s});
    const PassOutcome outcome =
        live.worker->pass({timed, false, rule_.warmup_passes != 0, index + 1});
    job.add_pass(series, outcome, timed);
    note_footprint(job);
    if (!timed || outcome.disturbed) return;
    timing_s_ += outcome.turn_s;
    if (!job.samples.empty()) observer_.measured(job);
  }

  void note_footprint(const Job& job) {
    for (auto part : {&Footprint::host_bytes, &Footprint::device_bytes}) {
      const std::uint64_t weights = job.loaded.weights_bytes;
      largest_pass_.*part =
          std::max(largest_pass_.*part + weights, job.memory.footprint.*part) - weights;
    }
  }

  void begin(Job& job, const SweepAction& step) {
    current_job_ = &job;
    current_ = step.range;
    observer_.starting(step);
  }

  /// Runs steps, and charges a failure to the range whose step it was. False if that has sent jobs
  /// back to wait for a new group.
  template <typename Steps>
  bool guarded(const Steps& steps) {
    try {
      steps();
    } catch (const WorkerFailure& failure) {
      const bool lacks_memory = dynamic_cast<const OutOfMemory*>(&failure) != nullptr;
      if (lacks_memory && retry_alone()) return false;
      fail(current_, failure.what(), lacks_memory && current_.size() == 1);
      if (dynamic_cast<const PrimedFailure*>(&failure) != nullptr) {
        while (!group_.empty()) shed(group_.back().job);
        return false;
      }
    }
    return true;
  }

  /// What runs out of memory beside other workers may well fit without them.
  bool retry_alone() {
    const auto is_another = [&](const LiveJob& live) { return live.job != current_job_; };
    const bool may_evict = evict_bytes_ > 0 && !solitary_.contains(current_job_);
    if (!may_evict && std::ranges::none_of(group_, is_another)) return false;
    solitary_.insert(current_job_);
    shed(current_job_);
    return true;
  }

  void fail(const LayerRange& range, const std::string& cause, bool too_large = false) {
    if (too_large) too_large_.insert(range.first);
    if (range.size() == 1 && !too_large) inputs_.note_failure(range.first);
    for (Job& job : jobs_) {
      if (job.range == range && job.state != State::done) job.state = State::failed;
    }
    if (reference_ && reference_->range == range) reference_->state = State::failed;
    group_.remove_if([](const LiveJob& live) { return live.job->state == State::failed; });
    observer_.failed({range, cause, too_large});
  }

  bool refuse_if_too_large(const Job& job) {
    const std::uint64_t bytes = executor_.expected_weights_bytes(job.range);
    if (job.range.size() == 1) {
      if (budget_.holds(bytes)) return false;
      const auto [host, device] = budget_.capacity;
      fail(job.range,
           fmt::format("its {} of weights do not fit in the {} of memory that {} has available",
                       format_bytes(static_cast<double>(bytes)),
                       format_bytes(static_cast<double>(std::min(host, device))),
                       device < host ? "the device" : "the host"),
           true);
      return true;
    }
    const auto [host, device] = budget_.largest_range;
    if (bytes <= std::min(host, device)) return false;
    fail(job.range, fmt::format("its {} of weights do not fit in the {} of memory allowed; measure "
                                "fewer layers at once, or raise {}",
                                format_bytes(static_cast<double>(bytes)),
                                format_bytes(static_cast<double>(std::min(host, device))),
                                device < host ? "--device-memory-budget" : "--memory-budget"));
    return true;
  }

  Footprint held() const {
    Footprint held{inputs_.bytes() + evict_bytes_, evict_bytes_};
    for (const LiveJob& live : group_) held = held + live.job->memory.footprint;
    return held;
  }

  bool has_room_for(const Job& job) const {
    const Job* first = group_.front().job;
    if (solitary_.contains(&job) || solitary_.contains(first) ||
        !executor_.can_join(first->range, job.range))
      return false;
    std::uint64_t weights = executor_.expected_weights_bytes(job.range);
    for (const int feeder : inputs_.feeders(job.range.first)) {
      weights = std::max(weights, executor_.expected_weights_bytes({feeder, feeder}));
    }
    return group_.size() < budget_.most_workers &&
           fits(held() + Footprint{weights, weights} + largest_pass_, budget_.memory);
  }

  /// A pass can take more than any before it did. True if a worker had to go.
  bool shed_while_over_budget() {
    const std::size_t before = group_.size();
    while (group_.size() > 1 && !fits(held(), budget_.memory)) shed(group_.back().job);
    if (group_.size() == 1 && !fits(group_.front().job->memory.footprint, budget_.memory)) {
      observer_.over_budget(group_.front().job->range, group_.front().job->memory.footprint);
    }
    return group_.size() < before;
  }

  /// The job keeps its samples, and goes on in a later group.
  void shed(Job* job) {
    job->state = State::waiting;
    group_.remove_if([&](const LiveJob& live) { return live.job == job; });
  }

  std::vector<Job>& jobs_;
  InputChain inputs_;
  const StoppingRule& rule_;
  const Budget& budget_;
  std::uint64_t evict_bytes_;
  std::uint64_t cache_bytes_;
  std::map<int, int> copies_;  // So many layers that are left out take each one's figures.
  Executor& executor_;
  SweepObserver& observer_;
  int last_start_ = 0;
  Footprint largest_pass_;  // beyond the weights, of any worker so far
  std::set<const Job*> solitary_;
  std::set<int> too_large_;
  std::set<LayerRange> preloaded_;
  std::optional<Job> reference_;
  int groups_ = 0;

  // Of the group under way:
  std::list<LiveJob> group_;
  std::vector<Job*> finished_;
  double warming_s_ = 0;
  double timing_s_ = 0;  // of the turn under way
  Job* current_job_ = nullptr;
  LayerRange current_;  // that of the job, or of a layer that feeds it
};

}  // namespace

void run_sweep(std::vector<Job>& jobs, std::map<int, SharedBundle> inputs,
               const SweepSettings& settings, Executor& executor, SweepObserver& observer) {
  Sweep(jobs, std::move(inputs), settings, executor, observer).run();
}

}  // namespace shardprof
