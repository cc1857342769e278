#include "orchestrator/sweep/sweep.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <map>
#include <set>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/process/worker_failure.hpp"

namespace shardprof {
namespace {

using State = Job::State;

struct Member {
  Job* job = nullptr;
  std::unique_ptr<RangeWorker> worker;
  std::uint64_t footprint_bytes = 0;
};

class Sweep {
 public:
  Sweep(std::vector<Job>& jobs, const SweepSettings& settings, Executor& executor,
        SweepObserver& observer)
      : jobs_(jobs), settings_(settings), executor_(executor), observer_(observer) {
    for (const Job& job : jobs) last_start_ = std::max(last_start_, job.range.first);
  }

  void run(std::map<int, SharedBundle> inputs) {
    bundles_ = std::move(inputs);
    while (std::ranges::count(jobs_, State::waiting, &Job::state) > 0) {
      drop_unneeded_bundles();
      fill_group();
      while (!group_.empty()) run_round();
    }
  }

 private:
  void fill_group() {
    for (Job& job : jobs_) {
      if (job.state != State::waiting || refuse_if_too_large(job)) continue;
      if (!group_.empty() && !has_room_for(job)) return;
      const bool primed_survived = guarded([&] { admit(job); });
      if (!primed_survived || shed_while_over_budget()) return;
    }
  }

  /// Warm-up has rounds of its own, so that all the timed passes of a round see the same machine.
  void run_round() {
    const auto is_cold = [](const Member& member) { return member.job->warmups_left > 0; };
    const bool warming = std::ranges::any_of(group_, is_cold);
    std::vector<Job*> turns;
    for (const Member& member : group_) {
      if (!warming || is_cold(member)) turns.push_back(member.job);
    }
    for (Job* job : turns) {
      if (job->state != State::running || is_finished(*job)) continue;
      guarded([&] { pass(*std::ranges::find(group_, job, &Member::job), false); });
      shed_while_over_budget();
    }
    // Not before the round's end: the last samples must follow the same work as the others.
    group_.remove_if([&](const Member& member) {
      if (!is_finished(*member.job)) return false;
      member.job->state = State::done;
      observer_.measured(*member.job);
      return true;
    });
  }

  bool is_finished(const Job& job) const {
    return std::ssize(job.samples_s) >= settings_.iterations;
  }

  void admit(Job& job) {
    const int first = job.range.first;
    if (!feed_up_to(first)) {
      job.state = State::blocked;
      return;
    }
    const Bundle& inputs = *bundles_.at(first);
    begin({Step::Kind::load, job.range});
    Member& member = group_.emplace_back(Member{&job, executor_.start(job.range, inputs)});
    job.state = State::running;
    job.warmups_left = settings_.warmup_passes;
    job.memory = member.worker->memory();
    job.inputs = inputs.layout.tensors;
    const bool feeds =
        job.range.size() == 1 && first < last_start_ && !bundles_.contains(first + 1);
    pass(member, feeds);
  }

  void pass(Member& member, bool publish) {
    Job& job = *member.job;
    const bool timed = job.warmups_left == 0 && !is_finished(job);
    begin({timed ? Step::Kind::time : Step::Kind::warm_up, job.range, job.last_pass_s});
    PassOutcome outcome = member.worker->pass(timed, publish);
    member.footprint_bytes = outcome.footprint_bytes;
    largest_pass_bytes_ =
        std::max(largest_pass_bytes_ + job.memory.weights_bytes, outcome.footprint_bytes) -
        job.memory.weights_bytes;
    job.last_pass_s = outcome.seconds;
    job.outputs = std::move(outcome.outputs);
    if (publish) bundles_[job.range.last + 1] = std::move(outcome.published);
    if (job.warmups_left > 0) --job.warmups_left;
    if (timed && !outcome.disturbed) {
      job.samples_s.push_back(outcome.seconds);
      observer_.measured(job);
    }
  }

  /// Makes the input of `layer` from the nearest one before it; false if a failure is in the way.
  bool feed_up_to(int layer) {
    const int nearest = nearest_input(layer);
    const auto obstacle = failed_layers_.lower_bound(nearest);
    if (obstacle != failed_layers_.end() && *obstacle < layer) return false;
    for (int feeder = nearest; feeder < layer; ++feeder) {
      begin({Step::Kind::feed, {feeder, feeder}});
      SharedBundle outputs =
          executor_.start({feeder, feeder}, *bundles_.at(feeder))->pass(false, true).published;
      bundles_[feeder + 1] = std::move(outputs);
      if (feeder > nearest) bundles_.erase(feeder);
    }
    return true;
  }

  int nearest_input(int layer) const { return std::prev(bundles_.upper_bound(layer))->first; }

  void drop_unneeded_bundles() {
    std::set<int> needed;
    for (const Job& job : jobs_) {
      if (job.state == State::waiting) needed.insert(nearest_input(job.range.first));
    }
    std::erase_if(bundles_, [&](const auto& entry) { return !needed.contains(entry.first); });
  }

  void begin(const Step& step) {
    current_ = step.range;
    observer_.starting(step);
  }

  /// Runs steps, and charges a failure to the range whose step it was. False if it emptied the
  /// group, whose other jobs then wait for a new one.
  template <typename Steps>
  bool guarded(const Steps& steps) {
    try {
      steps();
    } catch (const WorkerFailure& failure) {
      fail(current_, failure.what());
      if (dynamic_cast<const PrimedFailure*>(&failure) != nullptr) {
        while (!group_.empty()) shed_last();
        return false;
      }
    }
    return true;
  }

  void fail(const LayerRange& range, const std::string& cause) {
    if (range.size() == 1) failed_layers_.insert(range.first);
    for (Job& job : jobs_) {
      if (job.range == range && job.state != State::done) job.state = State::failed;
    }
    group_.remove_if([](const Member& member) { return member.job->state == State::failed; });
    observer_.failed(range, cause);
  }

  bool refuse_if_too_large(const Job& job) {
    if (job.range.size() == 1) return false;
    const std::uint64_t bytes = executor_.expected_weights_bytes(job.range);
    if (bytes <= settings_.largest_range_bytes) return false;
    fail(job.range, fmt::format("its {} of weights do not fit in the {} of memory allowed; measure "
                                "fewer layers at once, or raise --memory-budget",
                                format_bytes(static_cast<double>(bytes)),
                                format_bytes(static_cast<double>(settings_.largest_range_bytes))));
    return true;
  }

  std::uint64_t held_bytes() const {
    std::uint64_t bytes = 0;
    for (const Member& member : group_) bytes += member.footprint_bytes;
    for (const auto& [layer, bundle] : bundles_) bytes += bundle->segment.size();
    return bytes;
  }

  bool has_room_for(const Job& job) const {
    std::uint64_t weights = executor_.expected_weights_bytes(job.range);
    for (int feeder = nearest_input(job.range.first); feeder < job.range.first; ++feeder) {
      weights = std::max(weights, executor_.expected_weights_bytes({feeder, feeder}));
    }
    return group_.size() < settings_.most_workers &&
           held_bytes() + weights + largest_pass_bytes_ <= settings_.budget_bytes;
  }

  /// A pass can take more than any before it did. True if a worker had to go.
  bool shed_while_over_budget() {
    const std::size_t before = group_.size();
    while (group_.size() > 1 && held_bytes() > settings_.budget_bytes) shed_last();
    if (group_.size() == 1 && group_.front().footprint_bytes > settings_.budget_bytes) {
      observer_.over_budget(group_.front().job->range, group_.front().footprint_bytes);
    }
    return group_.size() < before;
  }

  /// The job keeps its samples, and goes on in a later group.
  void shed_last() {
    group_.back().job->state = State::waiting;
    group_.pop_back();
  }

  std::vector<Job>& jobs_;
  const SweepSettings& settings_;
  Executor& executor_;
  SweepObserver& observer_;
  int last_start_ = 0;
  std::map<int, SharedBundle> bundles_;  // by the layer that they enter
  std::list<Member> group_;
  std::set<int> failed_layers_;
  LayerRange current_;
  std::uint64_t largest_pass_bytes_ = 0;  // beyond the weights, of any worker so far
};

}  // namespace

void run_sweep(std::vector<Job>& jobs, std::map<int, SharedBundle> inputs,
               const SweepSettings& settings, Executor& executor, SweepObserver& observer) {
  Sweep(jobs, settings, executor, observer).run(std::move(inputs));
}

}  // namespace shardprof
