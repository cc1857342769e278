#include "orchestrator/report/html_report.hpp"

#include <fmt/format.h>

#include "common/text.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/plan/workloads/saved_plan.hpp"
#include "orchestrator/report/html_curves.hpp"
#include "orchestrator/report/html_plan.hpp"
#include "orchestrator/report/markup.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/operators.hpp"
#include "orchestrator/results/results_file.hpp"
#include "orchestrator/results/row_warnings.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof::html {

namespace {

// The parts of the report. Each is empty if the results have nothing for it.

std::string name_of(int layer, const Row& row) {
  return fmt::format("layer {}{}{}", layer, row.name.empty() ? "" : " (" + row.label() + ")",
                     row.same_as ? ", same as " + same_as_cell(row) : "");
}

/// The bar of a row that was not measured is pale.
const char* look_of(const Row& row, const char* measured, const char* copied) {
  return row.same_as ? copied : measured;
}

MedianInterval interval_in_stage(const Row& row) {
  return interval_of(row, row.samples.in_stage_s(), row.in_stage_s());
}

double peak_of(const Row& row) {
  std::uint64_t peak = row.memory.peak_bytes.value_or(0);
  for (const WorkloadPoint& point : row.points) peak = std::max(peak, point.peak_bytes);
  return static_cast<double>(peak);
}

double state_of(const Row& row) {
  return row.training ? static_cast<double>(row.training->state_bytes()) : 0;
}

/// `height_of` gives the top of what will be drawn for a row.
template <typename HeightOf>
Plot layers_plot(const char* title, const Results& results, const DrawnPlan& plan,
                 std::string (*format)(double), double height, HeightOf height_of) {
  double highest = 0;
  for (const auto& [range, row] : results.layer_rows) highest = std::max(highest, height_of(row));
  const auto whole = [](double x) { return fmt::format("{:.0f}", x); };
  Plot plot(title, {0.5, results.layers + 0.5, whole, true}, {0, highest, format}, height);
  for (std::size_t i = 0; i < plan.stages.size(); ++i) {
    const DrawnStage& stage = plan.stages[i];
    const std::string name = fmt::format("stage {}", i + 1);
    plot.band(stage.layers.first - 0.5, stage.layers.last + 0.5, i % 2 == 0, name,
              fmt::format("{} on {}: {}", name, stage.host, to_string(stage.layers)));
  }
  return plot;
}

/// `rows` are in the order in which to list them.
Markup layers_table(const Results& results, const std::vector<const Rows::value_type*>& rows) {
  const double total_s = sum_layers(results, {1, results.layers}).time_s;
  double longest_s = 0;
  bool has_operators = false;
  bool has_backward = false;
  bool has_copies = false;
  for (const auto& [range, row] : results.layer_rows) {
    longest_s = std::max(longest_s, row.in_stage_s());
    has_operators |= row.insight.operators.has_value();
    has_copies |= row.same_as.has_value();
    has_backward |= row.insight.backward_s.has_value();
  }
  std::vector<std::string> titles{">Layer", "Name", ">Time", ">Share", "", ">Memory"};
  if (has_copies) titles.emplace_back(">Same as");
  if (has_backward) titles.emplace_back(">Backward");
  if (has_operators) titles.insert(titles.end(), {">GFLOP/s", "Top operator"});
  std::vector<std::vector<Markup>> lines;
  for (const auto* entry : rows) {
    const Row& row = entry->second;
    const auto part_of = [&](double whole) { return whole > 0 ? row.in_stage_s() / whole : 0; };
    auto& cells = lines.emplace_back(
        std::vector<Markup>{layers_cell(entry->first), row.label(),
                            (row.is_finished() ? "" : "*") + format_seconds(row.in_stage_s()),
                            fmt::format("{:.1f}%", 100 * part_of(total_s)),
                            share_bar(part_of(longest_s)), format_bytes(row.memory_mb * 1e6)});
    if (has_copies) cells.emplace_back(same_as_cell(row));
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

Markup time_section(const Results& results, const DrawnPlan& plan) {
  constexpr std::size_t most_listed = 5;
  if (results.layer_rows.empty()) return {};
  const char* title = results.generation ? "Decode per layer" : "Time per layer";
  Plot plot = layers_plot(title, results, plan, format_seconds, 240, [](const Row& row) {
    // One wild interval must not flatten the chart.
    return std::clamp(interval_in_stage(row).high, row.in_stage_s(), 1.5 * row.in_stage_s());
  });
  for (const auto& [range, row] : results.layer_rows) {
    plot.bar(range.first, 0, row.in_stage_s(), look_of(row, "first", "first pale"),
             name_of(range.first, row) + ": " + format_seconds(row.in_stage_s()));
  }
  for (const auto& [range, row] : results.layer_rows) {
    const MedianInterval interval = interval_in_stage(row);
    if (interval.high > interval.low && !row.same_as)
      plot.whisker(range.first, interval.low, interval.high);
  }
  std::vector<const Rows::value_type*> slowest = all_rows(results);
  std::ranges::stable_sort(slowest, std::greater(),
                           [](const auto* entry) { return entry->second.in_stage_s(); });
  slowest.resize(std::min(slowest.size(), most_listed));
  const std::string pass = results.generation
                               ? fmt::format("time of one user's token at a context of {},",
                                             results.generation->typical_context())
                           : results.training ? "forward and backward pass"
                                              : "pass";
  return section(title,
                 "The median " + pass + " with its confidence interval, and the slowest layers.",
                 plot.svg() + layers_table(results, slowest));
}

Markup prefill_section(const Results& results, const DrawnPlan& plan) {
  if (results.layer_rows.empty() || !results.generation) return {};
  const Workload prefill = Workload::prefill(results.generation->prompt);
  const auto time_of = [&](const Row& row) { return Curves::of(row, results).at(prefill).time_s; };
  Plot plot = layers_plot("Prefill per layer", results, plan, format_seconds, 190, time_of);
  for (const auto& [range, row] : results.layer_rows) {
    plot.bar(range.first, 0, time_of(row), look_of(row, "third", "third pale"),
             name_of(range.first, row) + ": " + format_seconds(time_of(row)));
  }
  return section("Prefill per layer",
                 fmt::format("The median time of a prompt of {} tokens.", prefill.tokens),
                 plot.svg());
}

Markup memory_section(const Results& results, const DrawnPlan& plan) {
  if (results.layer_rows.empty()) return {};
  Plot plot = layers_plot("Memory per layer", results, plan, format_bytes, 190, [](const Row& row) {
    return row.memory_mb * 1e6 + state_of(row) + peak_of(row);
  });
  for (const auto& [range, row] : results.layer_rows) {
    const double bytes = row.memory_mb * 1e6;
    const std::string name = name_of(range.first, row);
    plot.bar(range.first, 0, bytes, look_of(row, "first", "first pale"),
             name + ": " + format_bytes(bytes));
    const double held = bytes + state_of(row);
    if (row.training) {
      plot.bar(range.first, bytes, held, "third",
               name + ": " + format_bytes(state_of(row)) + " of gradients and optimiser state");
    }
    if (!row.memory.peak_bytes) continue;
    plot.bar(range.first, held, held + peak_of(row), "second",
             name + ": " + format_bytes(peak_of(row)) + " in a pass");
  }
  std::vector<std::pair<const char*, const char*>> parts{{"first", "the layer itself"},
                                                         {"second", "peak of a pass"}};
  if (results.training) parts.emplace(parts.begin() + 1, "third", "gradients and optimiser state");
  return section("Memory per layer", "", legend(parts) + plot.svg());
}

Markup cuts_section(const Results& results, const DrawnPlan& plan) {
  if (results.layer_rows.empty()) return {};
  const auto bytes_of = [&](const Row& row) { return output_bytes(results, row); };
  Plot plot = layers_plot("Bytes at each cut", results, plan, format_bytes, 160, bytes_of);
  for (const auto& [range, row] : results.layer_rows) {
    plot.bar(range.first, 0, bytes_of(row), "third",
             "after " + name_of(range.first, row) + ": " + format_bytes(bytes_of(row)));
  }
  return section("Bytes at each cut",
                 fmt::format("What one {} sends on if a stage ends after that layer.",
                             results.generation ? "token" : "batch"),
                 plot.svg());
}

Markup layers_section(const Results& results) {
  if (results.layer_rows.empty()) return {};
  return section("All layers", "",
                 details(counted(std::ssize(results.layer_rows), "layer"),
                         layers_table(results, all_rows(results))));
}

/// A tip for each moment, and a stretch for each run of them in one phase.
void add_stretches(Plot& plot, const Timeline& timeline) {
  double from_s = 0;
  bool is_shaded = false;
  for (std::size_t i = 0; i < timeline.size(); ++i) {
    const Moment& at = timeline[i];
    const std::string tip =
        fmt::format("{}: {}, {}", format_seconds(at.time_s), to_string(at.layers), at.phase);
    plot.band(i > 0 ? timeline[i - 1].time_s : 0, at.time_s, false, "", tip);
    if (i + 1 < timeline.size() && timeline[i + 1].phase == at.phase) continue;
    is_shaded = !is_shaded;
    plot.band(std::exchange(from_s, at.time_s), at.time_s, is_shaded, at.phase, "");
  }
}

using Figure = double (*)(const Moment&);

Markup timeline_plot(const char* title, const Timeline& timeline, std::string (*format)(double),
                     const std::vector<std::pair<const char*, Figure>>& figures) {
  double highest = 0;
  for (const Moment& at : timeline) {
    for (const auto& [look, figure] : figures) highest = std::max(highest, figure(at));
  }
  Plot plot(title, {0, timeline.back().time_s, format_seconds}, {0, highest, format}, 140);
  add_stretches(plot, timeline);
  for (const auto& [look, figure] : figures) {
    std::vector<Point> points;
    points.reserve(timeline.size());
    for (const Moment& at : timeline) points.push_back({at.time_s, figure(at)});
    plot.line(points, look);
  }
  return element("h3", title) + plot.svg();
}

Markup parts_section(const Results& results) {
  const double total_s = sum_layers(results, {1, results.layers}).time_s;
  Lines lines;
  for (const auto& [name, layers, sum] : find_parts(results)) {
    const double share = total_s > 0 ? sum.time_s / total_s : 0;
    lines.push_back({name, layers_cell(layers), format_seconds(sum.stage_s),
                     fmt::format("{:.1f}%", 100 * share), share_bar(share),
                     format_bytes(static_cast<double>(sum.memory_bytes))});
  }
  if (lines.size() < 2) return {};
  return section(
      "Parts", "The layers that start within each module, added up.",
      folded_if_long("part", {"Module", ">Layers", ">Time", ">Share", "", ">Memory"}, lines));
}

Markup ranges_section(const Results& results) {
  Lines lines;
  std::vector<std::pair<Point, std::string>> dots;
  double longest_s = 0;
  for (const auto& [range, row] : results.range_rows) {
    const LayerSum sum = sum_layers(results, range);
    const auto bytes = static_cast<double>(sum.memory_bytes);
    const bool is_whole = sum.layers == range.size();
    const auto if_whole = [&](const std::string& cell) { return is_whole ? cell : ""; };
    const std::string error = format_error(sum.stage_s, row.in_stage_s());
    lines.push_back({layers_cell(range), format_seconds(row.in_stage_s()),
                     if_whole(format_seconds(sum.stage_s)), if_whole(error),
                     format_bytes(row.memory_mb * 1e6), if_whole(format_bytes(bytes)),
                     if_whole(format_error(bytes, row.memory_mb * 1e6))});
    if (!is_whole) continue;
    dots.emplace_back(Point{row.in_stage_s(), sum.stage_s}, to_string(range) + ": " + error);
    longest_s = std::max({longest_s, row.in_stage_s(), sum.stage_s});
  }
  const Axis axis{0, 1.05 * longest_s, format_seconds};
  Plot plot("Summed against measured time", axis, axis);
  plot.line({{0, 0}, {axis.high, axis.high}}, "guide");
  for (const auto& [at, tip] : dots) plot.dot(at, "first", tip);
  return section(
      "Summed against measured ranges",
      dots.empty() ? ""
                   : "Measured time across, summed time up. A range on the line adds up exactly.",
      (dots.empty() ? Markup() : plot.svg()) +
          folded_if_long("range",
                         {">Layers", ">Time", ">Summed", ">Error", ">Memory", ">Summed", ">Error"},
                         lines));
}

Markup operators_section(const Results& results) {
  constexpr std::size_t most_listed = 10;
  ModelOperators model = sum_operators(results);
  Lines paths;
  for (const HotPath& path : find_hot_paths(model.seconds_by_kind, results.dtype)) {
    paths.push_back({path.title, format_seconds(path.seconds),
                     fmt::format("{:.1f}%", 100 * path.share), share_bar(path.share), path.advice});
  }
  model.ranked.resize(std::min(model.ranked.size(), most_listed));
  const auto seconds_of = [&](const Operator& op) {
    return model.ranked[0].op.device_s > 0 ? op.device_s : op.self_s;
  };
  Lines operators;
  for (const auto& [op, slowest_layer] : model.ranked) {
    const double longest_s = seconds_of(model.ranked[0].op);
    operators.push_back(
        {op.name, std::to_string(op.calls), format_seconds(seconds_of(op)),
         share_bar(longest_s > 0 ? seconds_of(op) / longest_s : 0),
         fmt::format("layer {}{}", slowest_layer, op.module.empty() ? "" : ", " + op.module)});
  }
  return section("Hot operators", model.is_partial ? partial_operators_note : "",
                 table({"Class", ">Time", ">Share", "", "Advice"}, paths) +
                     table({"Operator", ">Calls", ">Self time", "", "Slowest in"}, operators));
}

Markup timeline_section(const Timeline& timeline) {
  if (timeline.empty()) return {};
  const auto plain = [](double value) { return fmt::format("{:g}", value); };
  Markup plots = timeline_plot("Busy CPUs", timeline, plain,
                               {{"first", [](const Moment& at) { return at.busy_cpus; }}});
  plots += timeline_plot("Memory", timeline, format_bytes,
                         {{"first", [](const Moment& at) { return at.process_bytes; }},
                          {"second", [](const Moment& at) { return at.system_bytes; }}});
  plots += legend({{"first", "the worker whose turn it is"}, {"second", "the whole machine"}});
  if (timeline.front().gpu_percent) {
    plots +=
        timeline_plot("GPU use in percent", timeline, plain,
                      {{"third", [](const Moment& at) { return at.gpu_percent.value_or(0); }}});
  }
  if (timeline.front().gpu_bytes) {
    plots += timeline_plot("GPU memory", timeline, format_bytes,
                           {{"third", [](const Moment& at) { return at.gpu_bytes.value_or(0); }}});
  }
  return section("Timeline", "", plots);
}

Markup system_section(const Results& results) {
  Lines lines;
  for (const yaml::Node& part :
       {to_yaml(results.system), to_yaml(results.settings), results.labels}) {
    for (const yaml::Node& item : part.items) {
      const auto bytes = item.key.ends_with("_bytes") ? parse_number(item.scalar) : std::nullopt;
      const std::string text = bytes ? format_bytes(*bytes) : yaml::one_line(item);
      if (text != "{}") lines.push_back({item.key, text});
    }
  }
  return section("System and settings", "", table({"Key", "Value"}, lines));
}

constexpr const char* head = R"(<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2028; --soft: #5c6672;
  --rule: #e2e5ea; --band: #1b20280d; --first: #3472c9; --second: #e59b34; --third: #2c9c83; }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151a; --card: #1b2027; --ink: #e5e9ef; --soft: #9ba6b4; --rule: #303844;
    --band: #e5e9ef10; --first: #5c9af0; --second: #e0a34d; --third: #45b99e; }
}
body { background: var(--page); color: var(--ink); font: 14px/1.45 system-ui, sans-serif;
  max-width: 1080px; margin: 0 auto; padding: 20px; overflow-wrap: anywhere; }
h1 { font-size: 20px; margin: 0 0 14px; }
h2 { font-size: 16px; margin: 0 0 4px; }
h3 { font-size: 13px; margin: 10px 0 0; }
p { color: var(--soft); margin: 0 0 6px; }
section, .tiles div { background: var(--card); border: 1px solid var(--rule); border-radius: 8px; }
section { padding: 14px 18px; margin: 12px 0; }
.tiles { display: flex; flex-wrap: wrap; gap: 12px; }
.tiles div { flex: 1 1 150px; padding: 10px 18px; color: var(--soft); }
.tiles b { display: block; color: var(--ink); font-size: 20px; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; min-width: 640px; margin-top: 8px; }
th, td { text-align: left; padding: 3px 10px; border-top: 1px solid var(--rule); }
td { min-width: 6em; } td.number { min-width: 0; }
th { color: var(--soft); font-weight: 600; border-top: 0; white-space: nowrap; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
summary { cursor: pointer; color: var(--soft); }
.plot { display: block; width: 100%; min-width: 720px; }
.share { width: 120px; height: 10px; }
text { fill: var(--soft); font-size: 12px; }
.first { --mark: var(--first); } .second { --mark: var(--second); } .third { --mark: var(--third); }
.fourth { --mark: #b565c9; }
rect, circle { fill: var(--mark); }
rect.pale { fill-opacity: .4; }
rect.band { fill: var(--band); } rect.clear { fill: transparent; }
rect:not(:has(title)), path, polyline, text { pointer-events: none; }
polyline { fill: none; stroke: var(--mark); stroke-width: 1.5; stroke-linejoin: round; }
.guide { --mark: var(--soft); stroke-dasharray: 5 4; stroke-width: 1; }
.grid { stroke: var(--rule); }
.whisker { stroke: var(--ink); fill: none; } .faint { stroke-opacity: .3; stroke-width: .7; }
h2.part { font-size: 20px; margin-top: 32px; }
pre { margin: 6px 0 0; padding: 10px 12px; background: var(--band); border-radius: 6px;
  font: 13px/1.45 ui-monospace, monospace; overflow-x: auto; }
pre + p { margin-top: 8px; }
pre.command { white-space: pre-wrap; user-select: all; }
.device { display: grid; grid-template-columns: 140px 3fr 2fr; gap: 2px 16px; margin-top: 10px; }
.device small { display: block; color: var(--soft); font-size: 13px; }
.track { position: relative; height: 16px; margin-top: 2px; background: var(--band); }
.track i { position: absolute; height: 100%; min-width: 2px; background: var(--mark); }
@media (max-width: 640px) {
  body { padding: 10px; } section { padding: 12px; } .tiles { gap: 8px; }
  .tiles div { flex-basis: 120px; padding: 8px 12px; }
  .device { grid-template-columns: 1fr 1fr; } .device b { grid-column: 1 / -1; }
}
.legend { color: var(--soft); } .legend span { margin-right: 16px; }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; background: var(--mark); }
</style>
)";

Markup tiles(const Results& results) {
  if (results.layer_rows.empty()) return {};
  const LayerSum sum = sum_layers(results, {1, results.layers});
  const auto slowest = std::ranges::max_element(
      results.layer_rows, {}, [](const auto& entry) { return entry.second.in_stage_s(); });
  const std::string layers = counted(sum.layers, "layer");
  const Markup memory =
      tile(format_bytes(static_cast<double>(sum.memory_bytes)), "memory of " + layers);
  if (results.is_of_stand_in()) return element("div", memory, {{"class", "tiles"}});
  Markup prefill;
  if (const auto& generation = results.generation) {
    prefill =
        tile(format_seconds(ModelCurves(results).time_s(Workload::prefill(generation->prompt))),
             fmt::format("a prompt of {} tokens", generation->prompt));
  }
  return element(
      "div",
      prefill +
          tile(format_seconds(sum.stage_s),
               (results.generation ? "a token" : "a batch") + (", summed over " + layers)) +
          memory +
          tile(format_seconds(slowest->second.in_stage_s()),
               "the slowest, " + to_string(slowest->first)),
      {{"class", "tiles"}});
}

Markup notes(const Results& results) {
  Markup markup;
  for (const std::string& line : split(results_notes(results, {}), '\n')) {
    if (!line.empty()) markup += element("p", line);
  }
  return section("Notes", "", markup);
}

Markup warnings_section(const Results& results, const std::vector<std::string>& more) {
  Markup markup;
  for (const std::string& warning : all_warnings(results)) {
    const auto repeats = [&](const std::string& other) { return other.ends_with(warning); };
    if (std::ranges::none_of(more, repeats)) markup += element("p", warning);
  }
  for (const std::string& warning : more) markup += element("p", warning);
  return section("Warnings", "", markup);
}

}  // namespace

std::string report_page(const Results& results, const DrawnPlan& plan,
                        const std::vector<std::string>& warnings) {
  const std::string of_profile = results_heading(results);
  const bool has_plan = !plan.stages.empty();
  const std::string heading = has_plan ? plan_heading(results, plan) : of_profile;
  const Markup warned = warnings_section(results, warnings);
  const Markup opening = has_plan ? plan_sections(results, plan, warned) + load_section(plan) +
                                        element("h2", "The profile", {{"class", "part"}}) +
                                        element("p", of_profile) + tiles(results)
                                  : tiles(results) + warned;
  const Markup body = element("h1", heading) + opening + prefill_section(results, plan) +
                      time_section(results, plan) + context_sections(results, plan) +
                      parts_section(results) + memory_section(results, plan) +
                      cuts_section(results, plan) + ranges_section(results) +
                      operators_section(results) + timeline_section(results.timeline) +
                      notes(results) + system_section(results) + layers_section(results);
  const Markup page =
      element("head", Markup::trusted(head) + element("title", heading)) + element("body", body);
  return "<!doctype html>\n" + element("html", page, {{"lang", "en"}}).source() + "\n";
}

std::string plan_page(const Pipeline& pipeline, const PlanNotes& notes,
                      const std::vector<std::string>& warnings) {
  const Results results =
      read_results(pipeline.scenario.profile_files.at(pipeline.plan.stages.front().type));
  DrawnPlan plan = parse_plan(plan_json(pipeline), results);
  plan.notes = notes;
  return report_page(with_quicker_attention(*results.at_degree(plan.degree)), plan, warnings);
}

}  // namespace shardprof::html
