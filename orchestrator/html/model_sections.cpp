#include <fmt/format.h>

#include "orchestrator/html/plot.hpp"
#include "orchestrator/html/sections.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/model_operators.hpp"
#include "orchestrator/results/sums.hpp"
#include "orchestrator/trace/hot_paths.hpp"

namespace shardprof::html {
namespace {

using Lines = std::vector<std::vector<Markup>>;

Markup folded_if_long(const std::string& noun, const std::vector<std::string>& titles,
                      const Lines& lines) {
  constexpr std::size_t most_open = 12;
  if (lines.size() <= most_open) return table(titles, lines);
  return details(counted(std::ssize(lines), noun), table(titles, lines));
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

}  // namespace

Markup plan_section(const DrawnPlan& plan) {
  double slowest_s = 0;
  for (const DrawnStage& stage : plan)
    slowest_s = std::max({slowest_s, stage.compute_s, stage.transfer_s});
  Lines lines;
  for (const auto& [host, layers, compute_s, transfer_s, memory_bytes] : plan) {
    lines.push_back({std::to_string(lines.size() + 1), host, layers_cell(layers),
                     format_seconds(compute_s), transfer_s > 0 ? format_seconds(transfer_s) : "-",
                     share_bar(slowest_s > 0 ? std::max(compute_s, transfer_s) / slowest_s : 0),
                     format_bytes(memory_bytes)});
  }
  return section(
      "Plan", "The slowest stage takes " + format_seconds(slowest_s) + ".",
      folded_if_long("stage", {">Stage", "Host", ">Layers", ">Compute", ">Transfer", "", ">Memory"},
                     lines));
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
  for (const auto& [at, tip] : dots) plot.dot(at, tip);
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
  for (const HotPath& path : find_hot_paths(model.seconds_by_kind)) {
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
  for (const yaml::Node* part : {&results.system, &results.settings, &results.labels}) {
    for (const yaml::Node& item : part->items) {
      const auto bytes = item.key.ends_with("_bytes") ? parse_number(item.scalar) : std::nullopt;
      const std::string text = bytes ? format_bytes(*bytes) : setting_text(item);
      if (text != "{}") lines.push_back({item.key, text});
    }
  }
  return section("System and settings", "", table({"Key", "Value"}, lines));
}

}  // namespace shardprof::html
