#include "orchestrator/plan/certainty.hpp"

#include "orchestrator/results/doubts.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

using TimeIn = std::function<double(Block)>;

/// Calls `visit` with each layer as the stages have it, and with its host's capacity.
template <typename Visit>
void for_each_layer(const Problem& problem, const Stages& stages, const Visit& visit) {
  for (const auto& [type, host, layers] : stages) {
    const Capacity& capacity = problem.types[type].capacity;
    for (int layer = layers.first; layer <= layers.last; ++layer)
      visit(capacity.layers[layer - 1], capacity);
  }
}

/// That all the stages' layers have.
std::size_t count_blocks(const Problem& problem, const Stages& stages) {
  std::optional<std::size_t> blocks;
  for_each_layer(problem, stages, [&](const LayerCost& layer, const Capacity& /*capacity*/) {
    if (layer.time_s > 0) blocks = std::min(layer.swings.size(), blocks.value_or(SIZE_MAX));
  });
  return blocks.value_or(0);
}

/// The standard deviation of a time's logarithm over the blocks.
double spread_of(std::size_t blocks, const TimeIn& time_in) {
  std::vector<double> logs;
  logs.reserve(blocks);
  for (std::size_t block = 0; block < blocks; ++block) logs.push_back(std::log(time_in(block)));
  return summarise(logs).stddev;
}

/// The standard error that no block shows: of the trial's factors, and from groups of layers that
/// were measured at different times.
double other_error(const Problem& problem, const Stages& stages) {
  const bool shares = problem.is_one_machine && problem.most_at_once > 1 && stages.size() > 1;
  double error_s = 0;
  double time_s = 0;
  for_each_layer(problem, stages, [&](const LayerCost& layer, const Capacity& capacity) {
    const auto [alone, shared] = layer.errors;
    error_s += layer.time_s * std::hypot(capacity.drift / 2, alone, shares ? shared : 0);
    time_s += layer.time_s;
  });
  return error_s / time_s;
}

std::optional<Interval> interval_of(const Problem& problem, const Stages& stages,
                                    const TimeIn& time_in) {
  const std::size_t blocks = count_blocks(problem, stages);
  if (blocks < 2) return std::nullopt;
  // A run is one more block, and the prediction has the error of the blocks' mean.
  const double spread = spread_of(blocks, time_in) * std::sqrt(1 + 1 / static_cast<double>(blocks));
  // Timing stops once it is this sure, which is soonest where the machine was briefly quiet.
  const double reach = std::exp(deviations_for(blocks) *
                                std::hypot(spread, other_error(problem, stages), target_error));
  const double time_s = time_in({});
  if (!std::isfinite(time_s * reach)) return std::nullopt;
  return Interval{time_s / reach, time_s * reach};
}

std::optional<Interval> interval_of(const Timing& timing, const Stages& stages) {
  return interval_of(*timing.passes.at(0).first, stages,
                     [&](Block block) { return timing.seconds(stages, block); });
}

/// Whether `rival` is no slower, or by less than noise could explain. However noisy the profile,
/// it may lose only a little.
bool is_tie(const Timing& timing, const Stages& fastest, const Stages& rival) {
  constexpr double rounding = 1e-9;
  constexpr double most_for_memory = 0.02;
  const bool saves_a_host = rival.size() < fastest.size();
  const double loss = std::log(timing.seconds(rival) / timing.seconds(fastest));
  if (loss < -rounding) return true;
  const Problem& problem = *timing.passes.at(0).first;
  const std::size_t blocks = std::min(count_blocks(problem, fastest), count_blocks(problem, rival));
  if (blocks < 2 || !(loss <= (saves_a_host ? worrying_share : most_for_memory))) return false;
  double spread = spread_of(blocks, [&](Block block) {
    return timing.seconds(rival, block) / timing.seconds(fastest, block);
  });
  // Two hosts do not drift together as the layers of one profile do.
  if (saves_a_host) {
    spread = std::max(
        spread, spread_of(blocks, [&](Block block) { return timing.seconds(fastest, block); }));
  }
  return loss <= deviations_for(blocks) * spread / std::sqrt(blocks) + rounding;
}

double least_headroom(const Problem& problem, const Stages& stages) {
  return std::ranges::min(cost_of(problem, stages).stages, {}, &StageCost::headroom_bytes)
      .headroom_bytes;
}

}  // namespace

Intervals intervals_of(const Problem& problem, const Stages& stages) {
  std::map<Block, PipelineCost> costs;
  const auto cost_in = [&](Block block) -> const PipelineCost& {
    if (!costs.contains(block)) costs[block] = cost_of(problem, stages, block);
    return costs[block];
  };
  Intervals found{
      interval_of(problem, stages, [&](Block block) { return cost_in(block).bottleneck_s(); }),
      interval_of(problem, stages, [&](Block block) { return cost_in(block).latency_s; })};
  for (std::size_t i = 0; i < stages.size(); ++i) {
    found.stages.push_back(interval_of(
        problem, {stages[i]}, [&](Block block) { return cost_in(block).stages[i].compute_s; }));
  }
  if (problem.step)
    found.step = interval_of(problem, stages, [&](Block block) { return *cost_in(block).step_s; });
  return found;
}

Intervals intervals_of(const Serving& serving, const Stages& stages) {
  Intervals found = intervals_of(serving.step(), stages);
  found.ttft = interval_of(serving.time_to_first_token(), stages);
  found.tpot = interval_of(serving.time_per_token(), stages);
  return found;
}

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
  if (!problem.is_one_machine && count_blocks(problem, fastest.stages) < 2) return fastest;
  const auto ties = [&](const Stages& rival) {
    const auto holds = [&](const Timing& one) { return is_tie(one, fastest.stages, rival); };
    return !rival.empty() && std::ranges::all_of(choice.timings, holds) &&
           choice.is_within_limits(rival);
  };
  const auto seconds = [&](const Stages& stages) { return choice.timings.at(0).seconds(stages); };
  // The search takes the stages of one machine to be at work all the time, which the shorter are
  // not.
  for (bool has_moved = problem.is_one_machine; std::exchange(has_moved, false);) {
    for (const Stages& rival : neighbours_of(problem, fastest.stages)) {
      if (seconds(rival) >= seconds(fastest.stages) || !ties(rival)) continue;
      fastest.stages = rival;
      has_moved = true;
    }
  }
  Stages chosen = fastest.stages;
  // On one machine the search takes every host to be at work, so fewer can be faster.
  for (std::size_t most = chosen.size() - 1; choice.search && !fastest.bound_s && most > 0;
       --most) {
    Problem smaller = problem;
    smaller.most_stages = static_cast<int>(most);
    const Stages rival = choice.search(smaller).stages;
    if (ties(rival)) {
      chosen = rival;
      if (seconds(rival) < seconds(fastest.stages)) fastest.stages = rival;
    } else if (!problem.is_one_machine) {
      break;
    }
  }
  std::vector<Stages> rivals;
  const auto headroom = [&](const Stages& stages) { return least_headroom(problem, stages); };
  for (;;) {
    rivals = neighbours_of(problem, chosen);
    std::erase_if(rivals, std::not_fn(ties));
    const auto roomiest = std::ranges::max_element(rivals, {}, headroom);
    if (rivals.empty() || headroom(*roomiest) <= (1 + worrying_share) * headroom(chosen)) break;
    chosen = *roomiest;
  }
  const bool is_preferred = chosen != fastest.stages;
  std::erase(rivals, fastest.stages);
  if (is_preferred) rivals.insert(rivals.begin(), fastest.stages);
  return {chosen, fastest.bound_s, rivals, is_preferred};
}

}  // namespace shardprof
