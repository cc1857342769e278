#include <fmt/format.h>
#include <unistd.h>

#include "common/text.hpp"
#include "orchestrator/commands/commands.hpp"
#include "orchestrator/report/compare_view.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

Results read_with_layers(const std::string& path) {
  Results results = read_results(path);
  if (results.layer_rows.empty()) {
    throw Error(path + " has no rows of single layers; profile it with --mode individual");
  }
  return results;
}

std::vector<std::string> find_regressions(const Comparison& comparison, double limit) {
  std::vector<std::string> found;
  const auto check = [&](const std::string& what, const Change& time, const Change& memory) {
    for (const auto& [figure, change] : {std::pair{"time", &time}, {"memory", &memory}}) {
      if (!change->is_real || change->share() <= limit) continue;
      found.push_back(fmt::format("the {} of {} ({:+.0f}%)", figure, what, 100 * change->share()));
    }
  };
  check("the total", comparison.total_time_s, comparison.total_memory_bytes);
  for (const LayerChange& layer : comparison.layers) {
    check(fmt::format("layer {}", layer.layer), layer.time_s, layer.memory_bytes);
  }
  return found;
}

}  // namespace

int run(const CompareCommand& command, Console& console) {
  constexpr std::size_t most_named = 5;
  const Comparison comparison =
      compare_results(read_with_layers(command.before), read_with_layers(command.after));
  if (comparison.layers.empty() && comparison.total_time_s.before == 0) {
    throw Error(command.before + " and " + command.after + " have no layer in common");
  }
  print_result(command.format == "json" ? compare_json(comparison)
                                        : compare_table(comparison, command.before, command.after,
                                                        Style::of(STDOUT_FILENO)));
  if (!command.fail_over) return 0;
  // A layer that now fails must not pass the gate.
  if (comparison.has_same_layers && !comparison.only_before.empty()) {
    throw Error(fmt::format("{} lacks layer {}, which {} has", command.after,
                            comparison.only_before.front(), command.before));
  }
  std::vector<std::string> found = find_regressions(comparison, *command.fail_over);
  if (found.empty() && comparison.total_time_s.noise > *command.fail_over) {
    console.warning(
        fmt::format("these runs are so noisy that the total could grow by {:.0f}% and pass; "
                    "profile on a quieter "
                    "machine, or with more samples",
                    100 * comparison.total_time_s.noise));
  }
  if (found.empty()) return 0;
  if (const std::size_t count = found.size(); count > most_named) {
    found.resize(most_named);
    found.push_back(fmt::format("and {} more", count - most_named));
  }
  throw Error(fmt::format("grown by over {:g}%: {}", 100 * *command.fail_over, join(found, ", ")));
}

}  // namespace shardprof
