#include "orchestrator/results/sums.hpp"

#include <ranges>

#include "orchestrator/results/distinct_weights.hpp"
#include "orchestrator/results/stage_time.hpp"

namespace shardprof {
namespace {

template <typename Layers>
LayerSum sum_over(const Results& results, const Layers& layers) {
  LayerSum sum;
  DistinctWeights memory;
  StageTime stage;
  for (const int layer : layers) {
    const Row* row = results.layer_row(layer);
    if (row == nullptr) continue;
    ++sum.layers;
    sum.time_s += row->in_stage_s();
    stage.add(row->in_stage_s(), row->queued());
    memory.add(whole_bytes(row->memory_mb * 1e6), row->shared_weights);
  }
  sum.stage_s = stage.seconds();
  sum.memory_bytes = memory.bytes();
  return sum;
}

}  // namespace

LayerSum sum_layers(const Results& results, const LayerRange& range) {
  return sum_over(results, std::views::iota(range.first, range.last + 1));
}

LayerSum sum_chosen_layers(const Results& results, const std::set<int>& layers) {
  return sum_over(results, layers);
}

std::vector<Drift> find_drifts(const Results& results) {
  // Each run counts its groups from 1, so it takes the time too to tell them apart.
  std::map<int, std::set<std::pair<double, int>>> groups_of;
  for (const Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (const auto& [range, row] : *rows) {
      if (!row.group) continue;
      groups_of[row.group->reference_layer].emplace(row.group->reference_s, row.group->number);
    }
  }
  std::vector<Drift> drifts;
  for (const auto& [layer, groups] : groups_of) {
    if (groups.size() < 2) continue;
    drifts.push_back(
        {layer, static_cast<int>(groups.size()), groups.begin()->first, groups.rbegin()->first});
  }
  return drifts;
}

}  // namespace shardprof
