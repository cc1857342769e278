#include "orchestrator/html/drawn_plan.hpp"

namespace shardprof::html {

DrawnPlan draw_plan(const Problem& problem, const Stages& stages) {
  DrawnPlan plan;
  for (const StageCost& cost : cost_of(problem, stages).stages) {
    const Stage& stage = stages[plan.size()];
    plan.push_back({stage.host, stage.layers, cost.compute_s, cost.transfer_s, cost.memory_bytes});
  }
  return plan;
}

DrawnPlan parse_plan(const std::string& text, const Results& results) {
  const yaml::Node root = yaml::parse(text);
  if (root.kind != yaml::Node::Kind::map || root.find("stages") == nullptr) {
    throw yaml::BadValue(0, "this is not the output of `shardprof plan --format json`");
  }
  const auto mismatch = [&] {
    return yaml::BadValue(0, "the plan is not one for the " + std::to_string(results.layers) +
                                 " layers of these results");
  };
  DrawnPlan plan;
  int next = 1;
  for (const yaml::Node& stage : root.at("stages").as_list()) {
    const std::int64_t last = stage.at("layer_end").as_int(1);
    if (stage.at("layer_start").as_int(1) != next || last < next || last > results.layers)
      throw mismatch();
    plan.push_back({stage.at("host").as_text(),
                    {next, static_cast<int>(last)},
                    stage.at("compute_s").as_quantity(),
                    stage.at("transfer_s").as_quantity(),
                    stage.at("memory_bytes").as_quantity()});
    next = plan.back().layers.last + 1;
  }
  if (next != results.layers + 1) throw mismatch();
  return plan;
}

}  // namespace shardprof::html
