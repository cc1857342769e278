#include <fmt/format.h>

#include "orchestrator/html/plot.hpp"
#include "orchestrator/html/sections.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"
#include "orchestrator/results/whole_profile.hpp"

namespace shardprof::html {
namespace {

std::string name_of(int layer, const Row& row) {
  return fmt::format("layer {}{}", layer, row.name.empty() ? "" : " (" + row.name + ")");
}

MedianInterval interval_of(const Row& row) { return summarise(row.samples.in_stage_s()).median; }
double peak_of(const Row& row) { return static_cast<double>(row.peak_bytes.value_or(0)); }

/// `height_of` gives the top of what will be drawn for a row.
template <typename HeightOf>
Plot layers_plot(const char* title, const Results& results, const DrawnPlan& plan,
                 std::string (*format)(double), double height, HeightOf height_of) {
  double highest = 0;
  for (const auto& [range, row] : results.layer_rows) highest = std::max(highest, height_of(row));
  const auto whole = [](double x) { return fmt::format("{:.0f}", x); };
  Plot plot(title, {0.5, results.layers + 0.5, whole, true}, {0, highest, format}, height);
  for (std::size_t i = 0; i < plan.size(); ++i) {
    const std::string stage = fmt::format("stage {}", i + 1);
    plot.band(plan[i].layers.first - 0.5, plan[i].layers.last + 0.5, i % 2 == 0, stage,
              fmt::format("{} on {}: {}", stage, plan[i].host, to_string(plan[i].layers)));
  }
  return plot;
}

/// `rows` are in the order in which to list them.
Markup layers_table(const Results& results, const std::vector<const Rows::value_type*>& rows) {
  const double total_s = sum_layers(results, {1, results.layers}).time_s;
  double longest_s = 0;
  bool has_operators = false;
  bool has_backward = false;
  for (const auto& [range, row] : results.layer_rows) {
    longest_s = std::max(longest_s, row.in_stage_s());
    has_operators |= row.insight.operators.has_value();
    has_backward |= row.insight.backward_s.has_value();
  }
  std::vector<std::string> titles{">Layer", "Name", ">Time", ">Share", "", ">Memory"};
  if (has_backward) titles.emplace_back(">Backward");
  if (has_operators) titles.insert(titles.end(), {">GFLOP/s", "Top operator"});
  std::vector<std::vector<Markup>> lines;
  for (const auto* entry : rows) {
    const Row& row = entry->second;
    const auto part_of = [&](double whole) { return whole > 0 ? row.in_stage_s() / whole : 0; };
    auto& cells = lines.emplace_back(
        std::vector<Markup>{layers_cell(entry->first), row.name,
                            (row.is_finished() ? "" : "*") + format_seconds(row.in_stage_s()),
                            fmt::format("{:.1f}%", 100 * part_of(total_s)),
                            share_bar(part_of(longest_s)), format_bytes(row.memory_mb * 1e6)});
    const Insight& insight = row.insight;
    if (has_backward)
      cells.emplace_back(insight.backward_s ? format_seconds(*insight.backward_s) : "");
    if (!insight.operators || insight.operators->top.empty()) continue;
    const std::optional<double> rate = insight.gflops_per_s(row.in_stage_s());
    cells.emplace_back(rate > 0 ? fmt::format("{:.1f}", *rate) : "");
    cells.emplace_back(insight.operators->top.front().name);
  }
  return table(titles, lines);
}

std::vector<const Rows::value_type*> all_rows(const Results& results) {
  std::vector<const Rows::value_type*> rows;
  rows.reserve(results.layer_rows.size());
  for (const auto& entry : results.layer_rows) rows.push_back(&entry);
  return rows;
}

}  // namespace

Markup time_section(const Results& results, const DrawnPlan& plan) {
  constexpr std::size_t most_listed = 5;
  if (results.layer_rows.empty()) return {};
  Plot plot = layers_plot("Time per layer", results, plan, format_seconds, 240, [](const Row& row) {
    // One wild interval must not flatten the chart.
    return std::clamp(interval_of(row).high, row.in_stage_s(), 1.5 * row.in_stage_s());
  });
  for (const auto& [range, row] : results.layer_rows) {
    plot.bar(range.first, 0, row.in_stage_s(), "first",
             name_of(range.first, row) + ": " + format_seconds(row.in_stage_s()));
  }
  for (const auto& [range, row] : results.layer_rows) {
    const MedianInterval interval = interval_of(row);
    if (interval.high > interval.low) plot.whisker(range.first, interval.low, interval.high);
  }
  std::vector<const Rows::value_type*> slowest = all_rows(results);
  std::ranges::stable_sort(slowest, std::greater(),
                           [](const auto* entry) { return entry->second.in_stage_s(); });
  slowest.resize(std::min(slowest.size(), most_listed));
  return section("Time per layer",
                 "The median pass with its confidence interval, and the slowest layers.",
                 plot.svg() + layers_table(results, slowest));
}

Markup memory_section(const Results& results, const DrawnPlan& plan) {
  if (results.layer_rows.empty()) return {};
  Plot plot = layers_plot("Memory per layer", results, plan, format_bytes, 190,
                          [](const Row& row) { return row.memory_mb * 1e6 + peak_of(row); });
  for (const auto& [range, row] : results.layer_rows) {
    const double bytes = row.memory_mb * 1e6;
    const std::string name = name_of(range.first, row);
    plot.bar(range.first, 0, bytes, "first", name + ": " + format_bytes(bytes));
    if (!row.peak_bytes) continue;
    plot.bar(range.first, bytes, bytes + peak_of(row), "second",
             name + ": " + format_bytes(peak_of(row)) + " in a pass");
  }
  return section(
      "Memory per layer", "",
      legend({{"first", "the layer itself"}, {"second", "peak of a pass"}}) + plot.svg());
}

Markup cuts_section(const Results& results, const DrawnPlan& plan) {
  if (results.layer_rows.empty()) return {};
  const auto bytes_of = [&](const Row& row) { return output_bytes(results, row); };
  Plot plot = layers_plot("Bytes at each cut", results, plan, format_bytes, 160, bytes_of);
  for (const auto& [range, row] : results.layer_rows) {
    plot.bar(range.first, 0, bytes_of(row), "third",
             "after " + name_of(range.first, row) + ": " + format_bytes(bytes_of(row)));
  }
  return section("Bytes at each cut", "What one batch sends on if a stage ends after that layer.",
                 plot.svg());
}

Markup layers_section(const Results& results) {
  if (results.layer_rows.empty()) return {};
  return section("All layers", "",
                 details(counted(std::ssize(results.layer_rows), "layer"),
                         layers_table(results, all_rows(results))));
}

}  // namespace shardprof::html
