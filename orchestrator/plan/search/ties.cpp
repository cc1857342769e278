#include "orchestrator/plan/search/ties.hpp"

#include "orchestrator/plan/certainty.hpp"
#include "orchestrator/results/row_warnings.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

/// Whether `other` is no slower, or by less than noise could explain. However noisy the profile,
/// it may lose only a little.
bool is_tie(const Timing& timing, const Stages& fastest, const Stages& other) {
  constexpr double rounding = 1e-9;
  constexpr double most_for_memory = 0.02;
  const bool saves_a_host = other.size() < fastest.size();
  const double loss = std::log(timing.seconds(other) / timing.seconds(fastest));
  if (loss < -rounding) return true;
  const Problem& problem = *timing.passes.at(0).first;
  const std::size_t periods =
      std::min(count_periods(problem, fastest), count_periods(problem, other));
  if (periods < 2 || !(loss <= (saves_a_host ? worrying_share : most_for_memory))) return false;
  double spread = spread_of(periods, [&](Period period) {
    return timing.seconds(other, period) / timing.seconds(fastest, period);
  });
  // Two hosts do not drift together as the layers of one profile do.
  if (saves_a_host) {
    spread = std::max(
        spread, spread_of(periods, [&](Period period) { return timing.seconds(fastest, period); }));
  }
  return loss <= deviations_for(periods) * spread / std::sqrt(periods) + rounding;
}

double least_headroom(const Problem& problem, const Stages& stages) {
  return std::ranges::min(cost_of(problem, stages).stages, {}, &StageCost::headroom_bytes)
      .headroom_bytes;
}

}  // namespace

std::vector<Stages> neighbours_of(const Problem& problem, const Stages& stages) {
  const std::vector<int> cuts = problem.cuts();
  std::vector<Stages> found;
  for (std::size_t i = 0; i + 1 < stages.size(); ++i) {
    const auto cut = std::ranges::lower_bound(cuts, stages[i].layers.last);
    for (const int moved : {*std::prev(cut), *std::next(cut)}) {
      if (moved < stages[i].layers.first || moved >= stages[i + 1].layers.last) continue;
      Stages other = stages;
      other[i].layers.last = moved;
      other[i + 1].layers.first = moved + 1;
      if (cost_of(problem, other).fits) found.push_back(std::move(other));
    }
  }
  return found;
}

Plan settle_ties(const Choice& choice, Plan fastest) {
  const Problem& problem = choice.problem;
  if (!problem.is_one_machine && count_periods(problem, fastest.stages) < 2) return fastest;
  const auto ties = [&](const Stages& other) {
    const auto holds = [&](const Timing& one) { return is_tie(one, fastest.stages, other); };
    return !other.empty() && std::ranges::all_of(choice.timings, holds) &&
           choice.is_within_limits(other);
  };
  const auto seconds = [&](const Stages& stages) { return choice.timings.at(0).seconds(stages); };
  // The search takes the stages of one machine to be at work all the time, which the shorter are
  // not.
  for (bool has_moved = problem.is_one_machine; std::exchange(has_moved, false);) {
    for (const Stages& other : neighbours_of(problem, fastest.stages)) {
      if (seconds(other) >= seconds(fastest.stages) || !ties(other)) continue;
      fastest.stages = other;
      has_moved = true;
    }
  }
  Stages chosen = fastest.stages;
  const bool may_prefer = problem.is_one_machine || HostKinds({&problem}).kinds() == 1;
  // On one machine the search takes every host to be at work, so fewer can be faster.
  for (std::size_t most = chosen.size() - 1;
       may_prefer && choice.search && !fastest.bound_s && most > 0; --most) {
    Problem smaller = problem;
    smaller.most_stages = static_cast<int>(most);
    const Stages other = choice.search(smaller).stages;
    if (ties(other)) {
      chosen = other;
      if (seconds(other) < seconds(fastest.stages)) fastest.stages = other;
    } else if (!problem.is_one_machine) {
      break;
    }
  }
  std::vector<Stages> others;
  const auto headroom = [&](const Stages& stages) { return least_headroom(problem, stages); };
  for (;;) {
    others = neighbours_of(problem, chosen);
    std::erase_if(others, std::not_fn(ties));
    const auto roomiest = std::ranges::max_element(others, {}, headroom);
    if (!may_prefer || others.empty() ||
        headroom(*roomiest) <= (1 + worrying_share) * headroom(chosen))
      break;
    chosen = *roomiest;
  }
  const bool is_preferred = chosen != fastest.stages;
  std::erase(others, fastest.stages);
  if (is_preferred) others.insert(others.begin(), fastest.stages);
  return {chosen, fastest.bound_s, others, is_preferred};
}

}  // namespace shardprof
