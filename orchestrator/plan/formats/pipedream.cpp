#include "orchestrator/plan/formats/pipedream.hpp"

#include <fmt/format.h>

#include "common/text.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

/// PipeDream splits a line at " -- ", and takes a name that starts with "Input" for an input.
std::string node_name(int layer, const Row& row) {
  std::string name = trim(printable(row.name));
  for (std::size_t at = 0; (at = name.find("--")) != std::string::npos;) name.erase(at, 1);
  if (!name.empty() && !name.starts_with("Input")) return name;
  return trim(fmt::format("Layer{} {}", layer, name));
}

std::string node_line(int number, const std::string& name, double forward_s, double backward_s,
                      double output_bytes, double weights_bytes) {
  return fmt::format(
      "node{} -- {} -- forward_compute_time={:.6f}, backward_compute_time={:.6f}, "
      "activation_size={:.1f}, parameter_size={:.1f}\n",
      number, name, forward_s * 1e3, backward_s * 1e3, output_bytes, weights_bytes);
}

std::string pipedream_graph(const Results& whole) {
  const std::vector<double> bytes = bytes_at_cuts(whole);
  std::string nodes = node_line(1, "Input", 0, 0, bytes[0], 0);
  std::string edges;
  for (const auto& [range, row] : whole.layer_rows) {
    const int layer = range.first;
    const double weights =
        row.weights_bytes ? static_cast<double>(*row.weights_bytes) : row.memory_mb * 1e6;
    nodes += node_line(layer + 1, node_name(layer, row), row.forward_s.value_or(row.additive_s()),
                       row.insight.backward_s.value_or(0), bytes[layer], weights);
    edges += fmt::format("\tnode{} -- node{}\n", layer, layer + 1);
  }
  return nodes + edges;
}

}  // namespace

void write_pipedream_graph(const Results& results, const std::string& file, Console& console) {
  constexpr FileKind graph{"a PipeDream graph",
                           [](const fs::path& /*path*/, const std::string& start) {
                             return start.starts_with("node") &&
                                    start.find(" -- forward_compute_time=") != std::string::npos;
                           }};
  OutputFile(file, graph).replace(pipedream_graph(results));
  console.note("wrote " + file);
  const std::string lacking =
      layers_where(results, [](const Row* row) { return !row->insight.backward_s; });
  if (!lacking.empty()) {
    console.warning("the backward time is 0 for " + lacking +
                    "; run profile again with --backward");
  }
}

}  // namespace shardprof
