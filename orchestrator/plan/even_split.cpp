#include "orchestrator/plan/even_split.hpp"

#include <map>
#include <set>

namespace shardprof {
namespace {

Stages split_evenly(const Problem& problem, Stages stages) {
  const std::vector<int> cuts = problem.cuts();
  const std::size_t parts = cuts.size() - 1;
  std::set<std::pair<std::size_t, std::string>> used;
  for (const Stage& stage : stages) used.emplace(stage.type, stage.host);
  for (std::size_t type = 0; type < problem.types.size(); ++type) {
    for (const std::string& host : problem.types[type].hosts) {
      if (!used.contains({type, host})) stages.push_back({type, host});
    }
  }
  stages.resize(std::min({stages.size(), parts, static_cast<std::size_t>(problem.most_stages)}));
  std::size_t from = 0;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const std::size_t to = from + parts / stages.size() + (i < parts % stages.size() ? 1 : 0);
    stages[i].layers = {cuts[from] + 1, cuts[to]};
    from = to;
  }
  return stages;
}

/// Of the difference between two stages' times. What both have cancels; the rest is summed in full,
/// as layers that are timed together tend to err together.
std::optional<double> noise_between_s(const Problem& problem, const Stage& a, const Stage& b) {
  std::map<const LayerCost*, int> holders;
  for (const Stage* stage : {&a, &b}) {
    for (int layer = stage->layers.first; layer <= stage->layers.last; ++layer) {
      ++holders[&problem.types[stage->type].capacity.layers[layer - 1]];
    }
  }
  double noise_s = 0;
  for (const auto& [layer, count] : holders) {
    if (!layer->noise_s) return std::nullopt;
    if (count == 1) noise_s += *layer->noise_s;
  }
  return noise_s;
}

}  // namespace

EvenSplit compare_with_even_split(const Problem& problem, const Stages& plan) {
  EvenSplit even{split_evenly(problem, plan)};
  even.cost = cost_of(problem, even.stages);
  const PipelineCost cost = cost_of(problem, plan);
  if (cost.bottleneck_s() == 0) return even;
  even.gain = even.cost.bottleneck_s() / cost.bottleneck_s() - 1;
  // The gain is gone if any stage of the plan is as slow as the even split's slowest.
  double worst_s = cost.bottleneck_s();
  for (std::size_t i = 0; i < plan.size(); ++i) {
    const auto noise_s = noise_between_s(problem, plan[i], even.stages[even.cost.slowest]);
    if (!noise_s) return even;
    worst_s = std::max(worst_s, cost.stages[i].compute_s + *noise_s);
  }
  even.noise = worst_s / cost.bottleneck_s() - 1;
  return even;
}

}  // namespace shardprof
