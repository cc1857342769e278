#include "orchestrator/commands/commands.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {

int run(const ShowCommand& command, Console& /*console*/) {
  const Results results = read_results(command.results);
  if (command.format == "json") {
    print_result(results_json(results));
  } else if (command.format == "csv") {
    print_result(results_csv(results));
  } else {
    print_result(results_table(results, Style::of(STDOUT_FILENO)));
  }
  return 0;
}

}  // namespace shardprof
