#include "orchestrator/profile/factors.hpp"

#include <numeric>

#include "orchestrator/plan/simulate.hpp"

namespace shardprof {
namespace {

std::vector<double> sums_of(const StageSamples& rounds) {
  std::vector<double> sums_s;
  for (const std::vector<double>& round : rounds)
    sums_s.push_back(std::reduce(round.begin(), round.end()));
  return sums_s;
}

Estimate ratio_of(std::vector<double> times_s, const std::vector<double>& others_s) {
  std::ranges::transform(times_s, others_s, times_s.begin(), std::divides());
  return estimate_of(by_period(times_s, &Summary::p50));
}

/// Simulates a pipeline whose stages take those times over and over, and returns its time for each
/// batch. A batch enters once the one that is `in_flight` before it has left.
double simulated_period(const std::vector<std::vector<double>>& by_stage, int in_flight) {
  constexpr int repeats = 8;
  const auto stages = static_cast<int>(by_stage.size());
  const auto rounds = static_cast<int>(by_stage.front().size());
  const int batches = 2 * repeats * rounds * in_flight;
  std::vector<Action> actions = pass_actions(batches, stages);
  const int each = static_cast<int>(actions.size()) / batches;
  std::vector<double> seconds(actions.size());
  for (int i = 0; i < std::ssize(actions); ++i) {
    Action& action = actions[i];
    if (action.kind != Action::Kind::forward) continue;
    // Passes that overlap in the pipeline are of one round, and so share the machine's speed.
    seconds[i] = by_stage[action.stage][(action.item + action.stage) % rounds];
    if (action.stage == 0 && action.item >= in_flight)
      action.after = i - (in_flight - 1) * each - 1;
  }
  // The first half of the batches fills the pipeline.
  const Simulation run = simulate(actions, seconds);
  return 2 * (run.actions.back().end_s - run.actions[actions.size() / 2 - 1].end_s) / batches;
}

/// Returns how much slower equal stages usually are for waiting on each other. It resamples each
/// period of rounds by itself, so that their median leaves out a stretch of other work.
double waiting_factor(const TrialSamples& samples) {
  const std::size_t count = std::min(samples.at_once_s.size(), profile_periods);
  std::vector<std::vector<std::vector<double>>> periods(count);
  for (int stage = 0; stage < samples.stages; ++stage) {
    std::vector<double> times;
    for (const std::vector<double>& round : samples.at_once_s) times.push_back(round.at(stage));
    const double usual_s = summarise(by_period(times, &Summary::mean)).p50;
    for (double& time : times) time /= usual_s;
    auto period = periods.begin();
    for (std::vector<double>& own : periods_of(times, count)) period++->push_back(std::move(own));
  }
  // A queue lets a stage get ahead of the next, but a token has to wait for the one before it.
  const int in_flight =
      samples.phase == "decode" ? samples.stages : 1 + queue_slots * (samples.stages - 1);
  std::vector<double> factors;
  factors.reserve(count);
  for (const auto& period : periods) factors.push_back(simulated_period(period, in_flight));
  return summarise(factors).p50;
}

Estimate slowdown_of(const TrialSamples& samples) {
  if (samples.at_once_s.empty()) return {1};
  return ratio_of(sums_of(samples.at_once_s), sums_of(samples.in_turn_s));
}

}  // namespace

Estimate stage_factor(const TrialSamples& samples) {
  if (samples.layers_s.empty()) return {1};
  return ratio_of(sums_of(samples.in_turn_s), samples.layers_s);
}

Estimate sharing_factor(const TrialSamples& samples) {
  const Estimate slowdown = slowdown_of(samples);
  return {slowdown.value * waiting_factor(samples), slowdown.error};
}

void take_rounds(std::span<const TrialSamples> all,
                 const std::function<void(std::size_t)>& add_round, double most_s,
                 const std::function<double()>& clock) {
  constexpr std::size_t least_rounds = 5;
  constexpr std::size_t least_to_agree = 10;
  const double start_s = clock();
  const auto is_known = [](const Estimate& one) { return one.error <= target_error * one.value; };
  const auto is_done = [&](const TrialSamples& samples) {
    const double taken_s = clock() - start_s;
    const std::size_t rounds = samples.in_turn_s.size();
    if (rounds >= least_rounds && taken_s >= most_s) return true;
    return rounds >= least_to_agree && taken_s >= most_s / 4 && is_known(stage_factor(samples)) &&
           is_known(slowdown_of(samples));
  };
  // The workloads take turns too, so that a stretch of other work cannot fall on just one.
  while (!std::ranges::all_of(all, is_done)) {
    for (std::size_t index = 0; index < all.size(); ++index) add_round(index);
  }
}

}  // namespace shardprof
