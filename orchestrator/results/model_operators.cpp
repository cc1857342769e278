#include "orchestrator/results/model_operators.hpp"

namespace shardprof {

ModelOperators sum_operators(const Results& results) {
  ModelOperators model;
  std::map<std::string, std::vector<std::pair<int, const Operator*>>> by_name;
  for (const auto& [range, row] : results.layer_rows) {
    const std::optional<Operators>& operators = row.insight.operators;
    if (!operators) continue;
    ++model.layers;
    model.is_partial |= operators->top.size() < operators->count;
    for (const auto& [kind, seconds] : operators->seconds_by_kind)
      model.seconds_by_kind[kind] += seconds;
    for (const Operator& op : operators->top) by_name[op.name].emplace_back(range.first, &op);
  }
  for (const auto& [name, uses] : by_name) {
    const auto slowest =
        std::ranges::max_element(uses, {}, [](const auto& use) { return use.second->cost(); });
    Operator sum = *slowest->second;
    for (const auto& [layer, op] : uses) {
      if (op == slowest->second) continue;
      sum.calls += op->calls;
      sum.self_s += op->self_s;
      sum.total_s += op->total_s;
      sum.device_s += op->device_s;
      sum.flops += op->flops;
    }
    model.ranked.push_back({sum, slowest->first});
  }
  std::ranges::stable_sort(model.ranked, std::greater(),
                           [](const PlacedOperator& placed) { return placed.op.cost(); });
  return model;
}

}  // namespace shardprof
