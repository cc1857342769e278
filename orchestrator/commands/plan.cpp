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
  if (command.format == "json") {
    print_result(plan_json(scenario, plan));
    return 0;
  }
  const ConsumerPlan given = plan_for_consumer(scenario, plan.stages, command.format);
  for (const std::string& warning : given.warnings) console.warning(warning);
  print_result(given.text);
  return 0;
}

}  // namespace shardprof
