#include <fmt/format.h>

#include <algorithm>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/io/tensor_yaml.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/results/sums.hpp"
#include "orchestrator/results/whole_profile.hpp"

namespace shardprof {
namespace {

std::string runtime_note(const yaml::Node& runtime) {
  const auto size = [&](const char* key) {
    return format_bytes(static_cast<double>(read_bytes(runtime.at(key))));
  };
  if (runtime.find("resident_bytes") == nullptr) return "";
  const bool on_device = runtime.find("device_bytes") != nullptr;
  return fmt::format("The runtime takes another {}{}, once per process.\n", size("resident_bytes"),
                     on_device ? ", and " + size("device_bytes") + " on the device" : "");
}

std::string leak_notes(const Rows& rows, const Style& style) {
  std::string text;
  for (const auto& [range, row] : rows) {
    if (!row.insight.leaks()) continue;
    text += fmt::format("{} {}, by {} a pass.\n", style.yellow("Leaking:"), to_string(range),
                        format_bytes(row.insight.growth->bytes_per_pass));
  }
  return text;
}

std::string timeline_note(const Timeline& timeline) {
  if (timeline.empty()) return "";
  const Moment& largest = *std::ranges::max_element(timeline, {}, &Moment::process_bytes);
  return fmt::format(
      "Over {} the largest worker took {} ({}, {}), and the machine at most {}.\n",
      format_seconds(timeline.back().time_s), format_bytes(largest.process_bytes),
      to_string(largest.layers), printable(largest.phase),
      format_bytes(std::ranges::max(timeline, {}, &Moment::system_bytes).system_bytes));
}

}  // namespace

std::string results_notes(const Results& results, const Style& style) {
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
  if (any_row([](const Row& row) { return row.compute_s.has_value(); })) {
    text +=
        "Time includes the copies to and from the device; shares and sums take compute alone.\n";
  }
  text += runtime_note(results.runtime) + timeline_note(results.timeline);
  text += leak_notes(results.layer_rows, style) + leak_notes(results.range_rows, style);
  for (const Drift& drift : find_drifts(results)) {
    text += fmt::format("Drift between {} groups of workers: {:.1f}% (layer {} took {} to {}).\n",
                        drift.groups, 100 * drift.share(), drift.reference_layer,
                        format_seconds(drift.least_s), format_seconds(drift.most_s));
  }
  const std::string missing = missing_layers(results);
  if (!missing.empty() && (!results.layer_rows.empty() || results.range_rows.empty())) {
    text += "Not measured: " + missing + "\n";
  }
  for (const auto& [range, failure] : results.failures) {
    text += fmt::format("{} {}{}: {}\n", style.red("Failed:"), to_string(range),
                        results.has_row(range) ? ", whose row is from an earlier run" : "",
                        printable(failure.cause));
  }
  return text;
}

}  // namespace shardprof
