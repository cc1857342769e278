#include <unistd.h>

#include "orchestrator/commands/plan_setup.hpp"
#include "orchestrator/report/plan_view.hpp"

namespace shardprof {
namespace {

/// Tensors that tracing made of constants are no weights to the model's own code.
std::set<std::string> weights_in_two_stages(const Problem& problem, const Stages& stages) {
  std::map<std::string, const Stage*> holders;
  std::set<std::string> names;
  for (const Stage& stage : stages) {
    for (int layer = stage.layers.first; layer <= stage.layers.last; ++layer) {
      const LayerCost& cost = problem.types[stage.type].capacity.layers[layer - 1];
      for (const auto& [name, bytes] : cost.shared_weights) {
        const bool is_elsewhere = holders.emplace(name, &stage).first->second != &stage;
        if (is_elsewhere && !name.starts_with(made_up_prefix)) names.insert(name);
      }
    }
  }
  return names;
}

}  // namespace

int run(const PlanCommand& command, Console& console) {
  const Scenario scenario = read_scenario(command.options, console);
  const Plan plan = plan_or_explain(scenario, console);
  if (command.format == "table") {
    print_result(plan_table(scenario, plan, Style::of(STDOUT_FILENO)));
    return 0;
  }
  if (plan.bound_s) console.note(describe_gap(scenario, plan));
  if (command.format == "device-map") {
    for (const std::string& tied : weights_in_two_stages(scenario.problem, plan.stages)) {
      console.warning("two devices need the tied weight " + tied +
                      ", but accelerate keeps tied weights on one; untie it before dispatching");
    }
  }
  print_result(command.format == "json" ? plan_json(scenario, plan)
                                        : plan_for_consumer(scenario, plan.stages, command.format));
  return 0;
}

}  // namespace shardprof
