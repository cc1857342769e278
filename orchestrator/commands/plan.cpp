#include <unistd.h>

#include "orchestrator/commands/plan_setup.hpp"
#include "orchestrator/report/plan_view.hpp"

namespace shardprof {

int run(const PlanCommand& command, Console& console) {
  const Scenario scenario = read_scenario(command.options, console);
  const Plan plan = plan_or_explain(scenario, console);
  if (command.format == "table") {
    print_result(plan_table(scenario, plan, Style::of(STDOUT_FILENO)));
    return 0;
  }
  if (plan.bound_s) console.note(describe_gap(scenario, plan));
  const bool is_json = command.format == "json";
  const std::string& consumer = is_json ? scenario.consumer : command.format;
  ConsumerPlan given;
  if (!consumer.empty() && consumer != "layers") {
    given = plan_for_consumer(scenario, plan.stages, consumer);
  }
  for (const std::string& warning : given.warnings) console.warning(warning);
  print_result(is_json ? plan_json(scenario, plan) : given.text);
  return 0;
}

}  // namespace shardprof
