#include "orchestrator/base/yaml.hpp"
#include "orchestrator/report/comparison.hpp"
#include "orchestrator/report/html_report.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/results_file.hpp"
#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  const Results results = parse_results(input);
  results_table(results, {.unicode = true}, {true, true, true});
  html::report_page(results, {});
  compare_results(results, results);
  results_csv(results, {true, true});
  results_csv(results, {.parts = true});
  results_json(results);
  require(find_conflicts(results, results).empty());
  require_stable(write_document(results_to_yaml(results)), [](const std::string& text) {
    return write_document(results_to_yaml(parse_results(text)));
  });
}
