#include "orchestrator/report/results_view.hpp"

#include <algorithm>
#include <fmt/format.h>

#include "common/text.hpp"
#include "orchestrator/base/stored.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/report/generation_view.hpp"
#include "orchestrator/report/insight_view.hpp"
#include "orchestrator/report/training_view.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

std::string runtime_note(const RuntimeCosts& runtime) {
  if (!runtime.resident_bytes) return "";
  const auto size = [](std::uint64_t bytes) { return format_bytes(static_cast<double>(bytes)); };
  return fmt::format(
      "The runtime takes another {}{}, once per process.\n", size(*runtime.resident_bytes),
      runtime.device_bytes ? ", and " + size(*runtime.device_bytes) + " on the device" : "");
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

std::string time_cell(const Row& row) {
  return (row.is_finished() ? "" : "*") + format_seconds(row.time_s);
}

/// A bare row has no bytes, and no type for any tensor but the first.
std::string output_cell(const Row& row, int batch_size) {
  if (row.bytes_out) return format_bytes(static_cast<double>(*row.bytes_out));
  return fmt::format("{:.0f} values", count_elements(row.shape_out) * batch_size);
}

std::string seconds_cell(const std::optional<double>& seconds) {
  return seconds ? format_seconds(*seconds) : "";
}

std::string bytes_cell(const std::optional<std::uint64_t>& bytes) {
  return bytes ? format_bytes(static_cast<double>(*bytes)) : "";
}

std::string rate_cell(const Row& row) {
  const std::optional<double> rate = row.insight.gflops_per_s(row.in_stage_s());
  return rate > 0 ? fmt::format("{:.1f}", *rate) : "";
}

/// To the memory of the range that ends one layer earlier, as a cumulative sweep has it.
std::string added_cell(const Results& results, const LayerRange& range) {
  const auto shorter = results.range_rows.find({range.first, range.last - 1});
  if (shorter == results.range_rows.end()) return "";
  const double added_mb = results.range_rows.at(range).memory_mb - shorter->second.memory_mb;
  return (added_mb < 0 ? "-" : "+") + format_bytes(std::abs(added_mb) * 1e6);
}

std::string layers_table(const Results& results, const Style& style) {
  constexpr int bar_width = 16;
  const LayerSum total = sum_layers(results, {1, results.layers});
  double longest_s = 0;
  bool has_copies = false;
  for (const auto& [range, row] : results.layer_rows) {
    longest_s = std::max(longest_s, row.in_stage_s());
    has_copies = has_copies || row.compute_s;
  }
  Table table({{"layer", Look::number},
               {"name"},
               {"same as", Look::number, Table::unless_empty},
               {"time", Look::number},
               {"compute", Look::number, Table::unless_empty},
               {"+/-", Look::number, Table::unless_empty},
               {"launch", Look::number, Table::unless_empty},
               {"device", Look::number, Table::unless_empty},
               {"share", Look::number},
               {"", Look::bar},
               {"memory", Look::number},
               {"peak", Look::number, Table::unless_empty},
               {"output", Look::number},
               {"GFLOP/s", Look::number, Table::unless_empty},
               {"backward", Look::number, Table::unless_empty},
               {"saved", Look::number, Table::unless_empty}});
  const auto ratio = [](double part, double whole) { return whole > 0 ? part / whole : 0; };
  for (const auto& [range, row] : results.layer_rows) {
    table.add({std::to_string(range.first), row.label(), same_as_cell(row), time_cell(row),
               seconds_cell(row.compute_s), margin_cell(row), seconds_cell(row.launch_s),
               seconds_cell(row.device_s),
               fmt::format("{:.1f}%", 100 * ratio(row.in_stage_s(), total.time_s)),
               style.bar(ratio(row.in_stage_s(), longest_s), bar_width),
               format_bytes(row.memory_mb * 1e6), bytes_cell(row.memory.peak_bytes),
               output_cell(row, results.batch_size), rate_cell(row),
               seconds_cell(row.insight.backward_s), bytes_cell(row.insight.saved_bytes)});
  }
  const std::string time = total_time_cell(results, total.stage_s);
  table.add({"",
             total.layers == results.layers ? "total" : fmt::format("total of {}", total.layers),
             "", has_copies ? "" : time, has_copies ? time : "", "", "", "", "", "",
             format_bytes(static_cast<double>(total.memory_bytes))});
  return table.render(style);
}

std::string ranges_table(const Results& results, const Style& style) {
  Table table({{"range", Look::number},
               {"time", Look::number},
               {"compute", Look::number, Table::unless_empty},
               {"+/-", Look::number, Table::unless_empty},
               {"summed", Look::number, Table::unless_empty},
               {"error", Look::number, Table::unless_empty},
               {"memory", Look::number},
               {"summed", Look::number, Table::unless_empty},
               {"error", Look::number, Table::unless_empty},
               {"peak", Look::number, Table::unless_empty},
               {"output", Look::number},
               {"last layer adds", Look::number, Table::unless_empty},
               {"backward", Look::number, Table::unless_empty}});
  for (const auto& [range, row] : results.range_rows) {
    const LayerSum sum = sum_layers(results, range);
    const auto memory = static_cast<double>(sum.memory_bytes);
    const auto if_whole = [&](const std::string& cell) {
      return sum.layers == range.size() ? cell : "";
    };
    table.add({fmt::format("{}-{}", range.first, range.last), time_cell(row),
               seconds_cell(row.compute_s), margin_cell(row), if_whole(format_seconds(sum.stage_s)),
               if_whole(format_error(sum.stage_s, row.in_stage_s())),
               format_bytes(row.memory_mb * 1e6), if_whole(format_bytes(memory)),
               if_whole(format_error(memory, row.memory_mb * 1e6)),
               bytes_cell(row.memory.peak_bytes), output_cell(row, results.batch_size),
               added_cell(results, range), seconds_cell(row.insight.backward_s)});
  }
  return table.render(style);
}

std::string parts_table(const Results& results, const Style& style) {
  const double total_s = sum_layers(results, {1, results.layers}).time_s;
  Table table({{"part"},
               {"layers"},
               {"time", Look::number},
               {"share", Look::number},
               {"memory", Look::number}});
  for (const auto& [name, layers, sum] : find_parts(results)) {
    table.add({name, layers_cell(layers), format_seconds(sum.stage_s),
               fmt::format("{:.1f}%", total_s > 0 ? 100 * sum.time_s / total_s : 0),
               format_bytes(static_cast<double>(sum.memory_bytes))});
  }
  return table.render_unless_empty(style);
}

std::string uncounted_note(const Results& results) {
  std::set<std::string> names;
  for (const Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (const auto& [range, row] : *rows) {
      if (!row.insight.operators) continue;
      names.insert(row.insight.operators->uncounted.begin(),
                   row.insight.operators->uncounted.end());
    }
  }
  if (names.empty()) return "";
  return fmt::format("FLOPs leave out {}, so the rows with those have no GFLOP/s.\n",
                     printable(join(names, ", ")));
}

}  // namespace

std::string same_as_cell(const Row& row) { return row.same_as ? std::to_string(*row.same_as) : ""; }

std::string total_time_cell(const Results& results, double seconds) {
  return results.is_of_stand_in() ? "" : format_seconds(seconds);
}

MedianInterval interval_of(const Row& row, const std::vector<double>& samples_s, double time_s) {
  const MedianInterval own = summarise(samples_s).median;
  if (!row.pool) return own;
  return {time_s * (1 - row.margin()), time_s * (1 + row.margin()), own.level};
}

std::string margin_cell(const Row& row) {
  return row.samples.in_stage_s().size() < 2 ? "" : fmt::format("{:.1f}%", 100 * row.margin());
}

std::string layers_cell(const std::set<int>& layers) {
  return join(runs_of(layers), ", ", [](const LayerRange& range) { return layers_cell(range); });
}

std::string results_notes(const Results& results, const Style& style) {
  const auto any_row = [&](const auto& test) {
    const auto passes = [&](const auto& entry) { return test(entry.second); };
    return std::ranges::any_of(results.layer_rows, passes) ||
           std::ranges::any_of(results.range_rows, passes);
  };
  std::string text;
  if (results.is_of_stand_in()) {
    text += printable(fmt::format("Memory is that of the checkpoint in {}. Times are those of a "
                                  "stand-in in {}: they show "
                                  "how the layers compare, and not the model's speed.",
                                  results.settings.quantisation.text(), results.dtype)) +
            "\n";
  }
  for (const auto& [range, row] : results.layer_rows) {
    constexpr double worth_a_line = 0.01;
    if (static_cast<double>(row.unused_bytes) <= worth_a_line * row.memory_mb * 1e6) continue;
    text += fmt::format("The memory of {} includes {} of weights that this pass never reads.\n",
                        to_string(range), format_bytes(static_cast<double>(row.unused_bytes)));
  }
  if (any_row([](const Row& row) { return !row.is_finished(); })) {
    text += "* Unfinished: run profile again, without --force, to finish it.\n";
  }
  if (any_row([](const Row& row) { return row.same_as.has_value(); })) {
    const auto is_measured = [](const Row* row) { return row != nullptr && !row->same_as; };
    text +=
        fmt::format("Measured: {}. Each other row has the figures of a layer that does the same.\n",
                    layers_where(results, is_measured));
  }
  if (any_row([](const Row& row) { return !row.shared_weights.empty(); })) {
    text += "Some layers share weights, which the total counts once.\n";
  }
  if (any_row([](const Row& row) { return row.is_bare(); })) {
    text +=
        "In rows from another profiler, memory includes the runtime's overhead, so sums overstate "
        "it.\n";
  }
  if (any_row([](const Row& row) { return row.compute_s.has_value(); })) {
    text +=
        "Time includes the copies to and from the device; shares and sums take compute alone.\n";
  }
  const bool has_operators =
      any_row([](const Row& row) { return row.insight.operators.has_value(); });
  if (results.generation && (has_operators || !results.range_rows.empty())) {
    text += "Operators and ranges are shown for the decoding of one token.\n";
  }
  text += uncounted_note(results) + runtime_note(results.runtime) + timeline_note(results.timeline);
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
  std::map<std::string, std::set<int>> too_large;  // by cause
  for (const auto& [range, failure] : results.failures) {
    if (results.is_too_large(range.first) && range.size() == 1) {
      too_large[failure.cause].insert(range.first);
      continue;
    }
    text += fmt::format("{} {}{}: {}\n", style.red("Failed:"), to_string(range),
                        results.has_row(range) ? ", whose row is from an earlier run" : "",
                        printable(failure.cause));
  }
  for (const auto& [cause, layers] : too_large) {
    text += fmt::format("{} layer {}: {}\n", style.red("Failed:"), layers_cell(layers),
                        printable(cause));
  }
  return text;
}

namespace {

/// Sets one rank's share at each degree beside the whole model.
std::string shares_table(const Results& results, const Style& style) {
  Table table({{"ranks", Look::number},
               {"a rank's layers", Look::number},
               {"weights", Look::number},
               {"least all-reduce", Look::number}});
  const auto add = [&](const Results& one) {
    const std::vector<CollectiveTimes>& times = one.runtime.collectives;
    const bool is_whole = missing_layers(one).empty();
    const auto sum = [&] { return sum_layers(one, {1, one.layers}); };
    table.add({std::to_string(one.degree()),
               is_whole ? format_seconds(sum().stage_s) : "incomplete",
               is_whole ? format_bytes(static_cast<double>(sum().memory_bytes)) : "",
               one.degree() == 1 ? "-"
               : times.empty()   ? "not measured"
                                 : format_seconds(times.front().all_reduce_s)});
  };
  if (!results.shares.empty() || results.degree() > 1) add(results);
  std::ranges::for_each(results.shares, add);
  return table.render_unless_empty(style);
}

}  // namespace

std::string results_heading(const Results& results) {
  std::string text =
      fmt::format("{}: {}, {}, {}", results.model_name, counted(results.layers, "layer"),
                  results.workload_text(), results.settings.quantisation.value_or(results.dtype));
  if (results.is_of_stand_in()) text += " timed as a stand-in in " + results.dtype;
  if (!results.float_dtype.empty()) text += " with " + results.float_dtype;
  if (results.degree() > 1) text += fmt::format(", one of {} ranks", results.degree());
  if (results.settings.device) text += ", " + results.settings.device.text();
  if (const std::string threads = results.settings.threads.text(); !threads.empty()) {
    text += ", " + threads + (threads == "1" ? " thread" : " threads");
  }
  if (results.under_llama_cpp())
    text += ", llama.cpp, flash attention " + results.llama_settings().flash_attention;
  for (const yaml::Node& label : results.labels.items)
    text += ", " + label.key + "=" + label.scalar;
  return printable(text);
}

std::string results_table(const Results& results, const Style& style, const Details& details) {
  if (results.has_both_attentions())
    return results_table(with_quicker_attention(results), style, details) + attention_note(results);
  std::vector<std::string> parts{style.bold(results_heading(results)) + "\n"};
  if (!results.layer_rows.empty())
    parts.push_back((results.generation ? generation_layers_table
                     : results.training ? training_layers_table
                                        : layers_table)(results, style));
  if (results.generation && missing_layers(results).empty() && !results.is_of_stand_in())
    parts.push_back(generation_curves_tables(results, style));
  if (!results.range_rows.empty()) parts.push_back(ranges_table(results, style));
  if (details.parts) parts.push_back(parts_table(results, style));
  parts.push_back(model_operators_table(results, style));
  if (details.operators) parts.push_back(row_operators_table(results, style));
  if (details.memory) parts.push_back(memory_phases_table(results, style));
  if (details.memory) parts.push_back(tensors_table(results, style));
  parts.push_back(shares_table(results, style));
  parts.push_back(results_notes(results, style));
  std::erase(parts, "");
  return join(parts, "\n");
}

void warn_of_absent_details(const Results& results, const Details& details, Console& console) {
  const auto has = [&](const auto& part) {
    const auto in_row = [&](const auto& entry) { return (entry.second.insight.*part).has_value(); };
    return std::ranges::any_of(results.layer_rows, in_row) ||
           std::ranges::any_of(results.range_rows, in_row);
  };
  if (details.operators && !has(&Insight::operators)) {
    console.warning("no row has operators; run profile again with --ops 5");
  }
  if (details.memory && !has(&Insight::phases)) {
    console.warning("no row has memory phases; run profile again with --force");
  }
  if (details.parts && find_parts(results).empty()) {
    console.warning(
        "no module has several of the layers without having all, so there are no parts");
  }
}

}  // namespace shardprof
