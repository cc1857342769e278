#include <fmt/format.h>

#include "common/text.hpp"
#include "orchestrator/report/results_view.hpp"

namespace shardprof {
namespace {

std::string text_field(std::string text) {
  // A spreadsheet would run it as a formula; the apostrophe makes it text.
  const std::string start = trim(text).substr(0, 1) + text.substr(0, 1);
  if (start.find_first_of("=+-@\t\r") != std::string::npos) text.insert(0, "'");
  if (text.find_first_of("\",;\t\r\n") == std::string::npos) return text;
  return '"' + join(split(text, '"'), "\"\"") + '"';
}

std::string bytes_field(const std::optional<std::uint64_t>& bytes) {
  return bytes ? std::to_string(*bytes) : "";
}

std::string line(const std::string& layer, const LayerRange& range, const Row& row) {
  return fmt::format("{},{},{},{},{},{},{},{},{},{},{}\n", layer, range.first, range.last,
                     text_field(row.name), row.time_s, row.memory_mb,
                     bytes_field(row.weights_bytes), bytes_field(row.bytes_in),
                     bytes_field(row.bytes_out), row.samples_s.size(), row.complete);
}

}  // namespace

std::string results_csv(const Results& results) {
  std::string text =
      "layer,layer_start,layer_end,name,time,memory,weights_bytes,bytes_in,bytes_out,samples,"
      "complete\n";
  for (const auto& [range, row] : results.layer_rows) {
    text += line(std::to_string(range.first), range, row);
  }
  for (const auto& [range, row] : results.range_rows) text += line("", range, row);
  return text;
}

}  // namespace shardprof
