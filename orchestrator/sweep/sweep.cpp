#include "orchestrator/sweep/sweep.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <set>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/process/worker_failure.hpp"
#include "orchestrator/sweep/input_chain.hpp"
#include "orchestrator/sweep/reference.hpp"

namespace shardprof {
namespace {

using State = Job::State;

/// Where the reference finds no room in a group, it runs after it, for at least this long.
constexpr std::size_t lone_reference_samples = 10;
constexpr double lone_reference_s = 0.05;

struct Member {
  Job* job = nullptr;
  std::unique_ptr<RangeWorker> worker;
};

class Sweep {
 public:
  Sweep(std::vector<Job>& jobs, std::map<int, SharedBundle> inputs, const SweepSettings& settings,
        Executor& executor, SweepObserver& observer)
      : jobs_(jobs),
        inputs_(std::move(inputs)),
        rule_(settings.rule),
        budget_(settings.budget),
        executor_(executor),
        observer_(observer) {
    for (const Job& job : jobs) last_start_ = std::max(last_start_, job.range.first);
  }

  void run() {
    while (has_waiting()) {
      begin_group();
      fill_group();
      while (std::ranges::any_of(group_, [&](const Member& m) { return !is_reference(*m.job); })) {
        run_round();
      }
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
      if ((!is_first && !has_room_for(job)) || !try_to_admit(job)) return;
      if (is_first && !group_.empty() && has_reference() && has_room_for(*reference_) &&
          !try_to_admit(*reference_)) {
        return;
      }
    }
  }

  /// False if the group should take no more.
  bool try_to_admit(Job& job) {
    return guarded([&] { admit(job); }) && !shed_while_over_budget();
  }

  /// Warm-up has rounds of its own, so that all the timed passes of a round see the same machine.
  void run_round() {
    const bool warming = !std::ranges::all_of(group_, &Job::warm, &Member::job);
    std::vector<Job*> turns;
    for (const Member& member : group_) {
      if (!warming || !member.job->warm) turns.push_back(member.job);
    }
    for (Job* job : turns) {
      if (job->state != State::running || is_full(job->samples.total_s.size(), rule_)) continue;
      guarded([&] { pass(*std::ranges::find(group_, job, &Member::job), false); });
      shed_while_over_budget();
    }
    retire_finished();
  }

  /// Not before a round's end: the last samples must follow the same work as the others. And jobs
  /// that have enough stay with those that have not, so that all medians cover the same time.
  void retire_finished() {
    const bool all_have_enough = std::ranges::all_of(group_, [&](const Member& member) {
      const Samples& samples = member.job->samples;
      return is_reference(*member.job) ||
             (has_enough(samples.total_s, timing_s_, rule_) &&
              (samples.compute_s.empty() || has_enough(samples.compute_s, timing_s_, rule_)));
    });
    group_.remove_if([&](const Member& member) {
      Job& job = *member.job;
      if (is_reference(job) || !(all_have_enough || is_full(job.samples.total_s.size(), rule_))) {
        return false;
      }
      release(member);
      job.state = State::done;
      finished_.push_back(&job);
      observer_.finished(job);
      return true;
    });
  }

  /// A row is good without what this adds to it. If the fault is wider, the next pass meets it.
  static void release(const Member& member) {
    try {
      member.job->released = member.worker->release();
    } catch (const WorkerFailure&) {
      member.job->released.reset();
    }
  }

  bool has_reference() const { return reference_ && reference_->state != State::failed; }

  void measure_drift() {
    ++groups_;
    if (!reference_) {
      const int layer = finished_.front()->range.first;
      const Job* chosen = choose_reference(finished_);
      reference_ = chosen != nullptr ? *chosen : Job{.range = {layer, layer}};
    }
    if (has_reference() && !reference_->latest_time_s() && try_to_admit(*reference_)) {
      const std::vector<double>& samples = reference_->samples.total_s;
      timing_s_ = 0;
      while (!group_.empty() && !is_full(samples.size(), rule_) &&
             (samples.size() < lone_reference_samples || timing_s_ < lone_reference_s)) {
        run_round();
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
      begin(job, {Step::Kind::feed, {layer, layer}});
      return executor_.start({layer, layer}, given)->pass({.publish = true}).published;
    });
    if (!inputs) {
      job.state = State::blocked;
      return;
    }
    begin(job, {Step::Kind::load, job.range});
    Member& member = group_.emplace_back(Member{&job, executor_.start(job.range, *inputs)});
    job.start(member.worker->loaded(), inputs->layout.tensors);
    job.warm = rule_.warmup_passes == 0;
    pass(member, job.range.size() == 1 && first < last_start_ && !inputs_.has(first + 1) &&
                     !is_reference(job));
  }

  void pass(Member& member, bool publish) {
    Job& job = *member.job;
    const bool timed = job.warm && !is_full(job.samples.total_s.size(), rule_);
    begin(job, {timed ? Step::Kind::time : Step::Kind::warm_up, job.range, job.last_turn_s});
    PassOutcome outcome = member.worker->pass({timed, publish, rule_.warmup_passes != 0});
    if (publish) inputs_.put(job.range.last + 1, std::move(outcome.published));
    const bool disturbed = outcome.disturbed;
    if (!disturbed) (timed ? timing_s_ : warming_s_) += outcome.turn_s;
    job.add_pass(std::move(outcome), timed);
    job.warm = job.warm || is_warm(job.warmups_s, warming_s_, rule_);
    for (auto part : {&Footprint::host_bytes, &Footprint::device_bytes}) {
      const std::uint64_t weights = job.loaded.weights_bytes;
      largest_pass_.*part =
          std::max(largest_pass_.*part + weights, job.memory.footprint.*part) - weights;
    }
    if (timed && !disturbed && !is_reference(job)) observer_.measured(job);
  }

  void begin(Job& job, const Step& step) {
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
      if (dynamic_cast<const OutOfMemory*>(&failure) != nullptr && retry_alone()) return false;
      fail(current_, failure.what());
      if (dynamic_cast<const PrimedFailure*>(&failure) != nullptr) {
        while (!group_.empty()) shed(group_.back().job);
        return false;
      }
    }
    return true;
  }

  /// What runs out of memory beside other workers may well fit without them.
  bool retry_alone() {
    const auto is_another = [&](const Member& member) { return member.job != current_job_; };
    if (std::ranges::none_of(group_, is_another)) return false;
    solitary_.insert(current_job_);
    shed(current_job_);
    return true;
  }

  void fail(const LayerRange& range, const std::string& cause) {
    if (range.size() == 1) inputs_.note_failure(range.first);
    for (Job& job : jobs_) {
      if (job.range == range && job.state != State::done) job.state = State::failed;
    }
    if (reference_ && reference_->range == range) reference_->state = State::failed;
    group_.remove_if([](const Member& member) { return member.job->state == State::failed; });
    observer_.failed(range, cause);
  }

  bool refuse_if_too_large(const Job& job) {
    if (job.range.size() == 1) return false;
    const std::uint64_t bytes = executor_.expected_weights_bytes(job.range);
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
    Footprint held{.host_bytes = inputs_.bytes()};
    for (const Member& member : group_) held = held + member.job->memory.footprint;
    return held;
  }

  bool has_room_for(const Job& job) const {
    if (solitary_.contains(&job) || solitary_.contains(group_.front().job)) return false;
    std::uint64_t weights = executor_.expected_weights_bytes(job.range);
    for (int feeder = inputs_.nearest(job.range.first); feeder < job.range.first; ++feeder) {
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
    group_.remove_if([&](const Member& member) { return member.job == job; });
  }

  std::vector<Job>& jobs_;
  InputChain inputs_;
  const StoppingRule& rule_;
  const Budget& budget_;
  Executor& executor_;
  SweepObserver& observer_;
  int last_start_ = 0;
  Footprint largest_pass_;  // beyond the weights, of any worker so far
  std::set<const Job*> solitary_;
  std::optional<Job> reference_;
  int groups_ = 0;

  // Of the group under way:
  std::list<Member> group_;
  std::vector<Job*> finished_;
  double warming_s_ = 0;
  double timing_s_ = 0;
  Job* current_job_ = nullptr;
  LayerRange current_;  // that of the job, or of a layer that feeds it
};

}  // namespace

void run_sweep(std::vector<Job>& jobs, std::map<int, SharedBundle> inputs,
               const SweepSettings& settings, Executor& executor, SweepObserver& observer) {
  Sweep(jobs, std::move(inputs), settings, executor, observer).run();
}

}  // namespace shardprof
