#include <fmt/format.h>

#include "common/text.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/results/row_keys.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

std::string text_field(std::string text) {
  // A spreadsheet would run it as a formula; the apostrophe makes it text.
  const std::string start = trim(text).substr(0, 1) + text.substr(0, 1);
  if (start.find_first_of("=+-@\t\r") != std::string::npos) text.insert(0, "'");
  if (text.find_first_of("\",;\t\r\n") == std::string::npos) return text;
  return '"' + join(split(text, '"'), "\"\"") + '"';
}

template <typename Number>
std::string field(const std::optional<Number>& value) {
  return value ? fmt::to_string(*value) : "";
}

/// Calls `visit` with each key of the columns after `complete`.
template <typename Visit>
void for_later_columns(const Visit& visit) {
  for (const auto& key : row_keys::parts) visit(key);
  for (const auto& key : row_keys::peaks) visit(key);
  for (const auto& key : row_keys::start_up) visit(key);
}

/// The same for those at the end.
template <typename Visit>
void for_last_columns(const Visit& visit) {
  for (const auto& key : row_keys::queued) visit(key);
  for (const auto& key : row_keys::reserved) visit(key);
}

std::string line(const std::string& layer, const LayerRange& range, const Row& row) {
  std::string text = fmt::format("{},{},{},{},{},{},{},{},{},{},{}", layer, range.first, range.last,
                                 text_field(row.name), row.time_s, row.memory_mb,
                                 field(row.weights_bytes), field(row.bytes_in),
                                 field(row.bytes_out), row.samples.total_s.size(), row.complete);
  for_later_columns([&](const auto& key) { text += "," + field(row.*key.field); });
  const Insight& insight = row.insight;
  const MedianInterval interval = summarise(row.samples.total_s).median;
  text += row.samples.total_s.empty()
              ? ",,,"
              : fmt::format(",{},{},{}", interval.low, interval.high, interval.level);
  text += fmt::format(",{},{},{},{}", field(row.overhead_bytes),
                      insight.operators ? std::to_string(insight.operators->flops) : "",
                      field(insight.backward_s), field(insight.saved_bytes));
  for_last_columns([&](const auto& key) { text += "," + field(row.*key.field); });
  return text + "\n";
}

}  // namespace

std::string results_csv(const Results& results) {
  std::string text =
      "layer,layer_start,layer_end,name,time,memory,weights_bytes,bytes_in,bytes_out,samples,"
      "complete";
  for_later_columns([&](const auto& key) { text.append(",").append(key.name); });
  text += ",ci_low,ci_high,ci_level,overhead_bytes,flops,backward_time,saved_bytes";
  for_last_columns([&](const auto& key) { text.append(",").append(key.name); });
  text += "\n";
  for (const auto& [range, row] : results.layer_rows) {
    text += line(std::to_string(range.first), range, row);
  }
  for (const auto& [range, row] : results.range_rows) text += line("", range, row);
  return text;
}

}  // namespace shardprof
