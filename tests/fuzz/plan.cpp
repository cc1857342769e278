#include "orchestrator/plan/workloads/saved_plan.hpp"
#include "orchestrator/report/html_report.hpp"
#include "orchestrator/results/results_file.hpp"
#include "tests/fuzz/fuzz.hpp"

/// The first byte chooses the results, in the order in which run.py plans them.
void shardprof::check(const std::string& input) {
  static const std::array all{read_results(FIXTURES "/released/v1/fleet/results-board.yml"),
                              read_results(FIXTURES "/results-v2.yml"),
                              read_results(FIXTURES "/released/v2/training.yml"),
                              read_results(FIXTURES "/released/v2/gguf.yml")};
  if (input.empty()) return;
  const Results& results = all[static_cast<unsigned char>(input[0]) % all.size()];
  const std::string text = input.substr(1);
  may_refuse([&] {
    const SavedPlan saved(file_with(text));
    PlanRequest request;
    request.traffic.sequences = 1;
    saved.complete(request);
    require(saved.hosts() >= 1 && saved.hosts() <= std::ssize(saved.stages()));
  });
  const html::DrawnPlan plan = html::parse_plan(text, results);
  html::report_page(*results.at_degree(plan.degree), plan);
}
