#include "orchestrator/commands/plan_setup.hpp"
#include "orchestrator/html/page.hpp"
#include "orchestrator/io/output_file.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

html::DrawnPlan plan_to_draw(const ShowCommand& command, const Results& results, Console& console) {
  if (command.stages) {
    const Scenario scenario =
        read_scenario({.results = {command.results}, .stages = command.stages}, console);
    return html::draw_plan(scenario.problem, plan_or_explain(scenario, console).stages);
  }
  if (command.plan.empty()) return {};
  return yaml::in_file(command.plan,
                       [&] { return html::parse_plan(read_file(command.plan), results); });
}

void note_absent_details(const ShowCommand& command, const Results& results, Console& console) {
  const auto has = [&](const auto& part) {
    const auto in_row = [&](const auto& entry) { return (entry.second.insight.*part).has_value(); };
    return std::ranges::any_of(results.layer_rows, in_row) ||
           std::ranges::any_of(results.range_rows, in_row);
  };
  if (command.operators && !has(&Insight::operators)) {
    console.warning("no row has operators; run profile again with --ops 5");
  }
  if (command.memory && !has(&Insight::phases)) {
    console.warning("no row has memory phases; run profile again with --force");
  }
}

}  // namespace

int run(const ShowCommand& command, Console& console) {
  const Results results = read_results(command.results);
  if (!command.html.empty()) {
    const std::string page = html::report_page(results, plan_to_draw(command, results, console));
    OutputFile(command.html).replace(page);
    console.note("wrote " + command.html);
  } else if (command.format == "json") {
    print_result(results_json(results));
  } else if (command.format == "csv") {
    print_result(results_csv(results));
  } else {
    note_absent_details(command, results, console);
    print_result(
        results_table(results, Style::of(STDOUT_FILENO), {command.operators, command.memory}));
  }
  return 0;
}

}  // namespace shardprof
