#include <fmt/format.h>

#include <algorithm>

#include "common/text.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/model/distinct_weights.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/report/table.hpp"

namespace shardprof {
namespace {

using Look = Table::Look;

std::string heading(const Results& results) {
  std::string text =
      fmt::format("{}: {}, batch {}, {}", results.model_name, counted(results.layers, "layer"),
                  results.batch_size, results.dtype);
  if (const yaml::Node* device = results.settings.find("device")) text += ", " + device->scalar;
  if (const yaml::Node* threads = results.settings.find("threads")) {
    text += ", " + threads->scalar + (threads->scalar == "1" ? " thread" : " threads");
  }
  return printable(text);
}

std::string time_cell(const Row& row) {
  return (row.is_finished() ? "" : "*") + format_seconds(row.time_s);
}

/// PipeEdge records no bytes, and no type for any tensor but the first.
std::string output_cell(const Row& row, int batch_size) {
  if (row.bytes_out) return format_bytes(static_cast<double>(*row.bytes_out));
  double elements = 0;
  for (const Shape& shape : row.shape_out) {
    double product = batch_size;
    for (const std::int64_t size : shape) product *= static_cast<double>(size);
    elements += product;
  }
  return fmt::format("{:.0f} values", elements);
}

std::string layers_table(const Results& results, const Style& style) {
  constexpr int bar_width = 16;
  constexpr double most_bytes = 1e18;
  double total_s = 0;
  double longest_s = 0;
  DistinctWeights memory;
  for (const auto& [range, row] : results.layer_rows) {
    total_s += row.time_s;
    longest_s = std::max(longest_s, row.time_s);
    memory.add(static_cast<std::uint64_t>(std::min(row.memory_mb * 1e6, most_bytes)),
               row.shared_weights);
  }
  Table table({{"layer", Look::number},
               {"name"},
               {"time", Look::number},
               {"share", Look::number},
               {"", Look::bar},
               {"memory", Look::number},
               {"output", Look::number}});
  const auto ratio = [](double part, double whole) { return whole > 0 ? part / whole : 0; };
  for (const auto& [range, row] : results.layer_rows) {
    table.add({std::to_string(range.first), row.name, time_cell(row),
               fmt::format("{:.1f}%", 100 * ratio(row.time_s, total_s)),
               style.bar(ratio(row.time_s, longest_s), bar_width),
               format_bytes(row.memory_mb * 1e6), output_cell(row, results.batch_size)});
  }
  const std::ptrdiff_t count = std::ssize(results.layer_rows);
  table.add({"", count == results.layers ? "total" : fmt::format("total of {}", count),
             format_seconds(total_s), "", "", format_bytes(static_cast<double>(memory.bytes()))});
  return table.render(style);
}

std::string ranges_table(const Results& results, const Style& style) {
  Table table({{"range", Look::number},
               {"time", Look::number},
               {"memory", Look::number},
               {"output", Look::number}});
  for (const auto& [range, row] : results.range_rows) {
    table.add({fmt::format("{}-{}", range.first, range.last), time_cell(row),
               format_bytes(row.memory_mb * 1e6), output_cell(row, results.batch_size)});
  }
  return table.render(style);
}

std::vector<LayerRange> unmeasured(const Results& results) {
  std::vector<LayerRange> gaps;
  for (int layer = 1; layer <= results.layers; ++layer) {
    if (results.layer_row(layer) != nullptr) continue;
    if (gaps.empty() || gaps.back().last != layer - 1) gaps.push_back({layer, layer});
    gaps.back().last = layer;
  }
  return gaps;
}

std::string notes(const Results& results, const Style& style) {
  const auto any_row = [&](const auto& test) {
    const auto passes = [&](const auto& entry) { return test(entry.second); };
    return std::ranges::any_of(results.layer_rows, passes) ||
           std::ranges::any_of(results.range_rows, passes);
  };
  std::string text;
  if (any_row([](const Row& row) { return !row.is_finished(); })) {
    text += "* Unfinished: run profile again, without --force, to finish it.\n";
  }
  if (any_row([](const Row& row) { return !row.shared_weights.empty(); })) {
    text += "Some layers share weights, which the total counts once.\n";
  }
  if (any_row([](const Row& row) { return row.from_pipeedge(); })) {
    text +=
        "In rows from PipeEdge, memory includes the runtime's overhead, so sums overstate it.\n";
  }
  const std::vector<LayerRange> gaps = unmeasured(results);
  if (!gaps.empty() && (!results.layer_rows.empty() || results.range_rows.empty())) {
    text +=
        "Not measured: " + join(gaps, ", ", [](LayerRange gap) { return to_string(gap); }) + "\n";
  }
  for (const auto& [range, failure] : results.failures) {
    text += fmt::format("{} {}{}: {}\n", style.red("Failed:"), to_string(range),
                        results.has_row(range) ? ", whose row is from an earlier run" : "",
                        printable(failure.cause));
  }
  return text;
}

}  // namespace

std::string results_table(const Results& results, const Style& style) {
  std::vector<std::string> parts{style.bold(heading(results)) + "\n"};
  if (!results.layer_rows.empty()) parts.push_back(layers_table(results, style));
  if (!results.range_rows.empty()) parts.push_back(ranges_table(results, style));
  if (std::string text = notes(results, style); !text.empty()) parts.push_back(std::move(text));
  return join(parts, "\n");
}

}  // namespace shardprof
