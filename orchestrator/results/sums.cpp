#include "orchestrator/results/sums.hpp"

#include <set>

#include "orchestrator/results/distinct_weights.hpp"

namespace shardprof {

LayerSum sum_layers(const Results& results, const LayerRange& range) {
  LayerSum sum;
  DistinctWeights memory;
  for (int layer = range.first; layer <= range.last; ++layer) {
    const Row* row = results.layer_row(layer);
    if (row == nullptr) continue;
    ++sum.layers;
    sum.time_s += row->in_stage_s();
    memory.add(whole_bytes(row->memory_mb * 1e6), row->shared_weights);
  }
  sum.memory_bytes = memory.bytes();
  return sum;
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
