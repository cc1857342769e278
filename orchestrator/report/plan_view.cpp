#include "orchestrator/report/plan_view.hpp"

#include <cmath>
#include <fmt/format.h>

#include "orchestrator/base/json.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {
namespace {

std::string stages_table(const Scenario& scenario, const Stages& stages, const PipelineCost& cost,
                         const Style& style) {
  constexpr int bar_width = 12;
  const std::vector<HostType>& types = scenario.problem.types;
  Table table({{"stage", Look::number},
               {"host"},
               {"type", Look::text, Table::unless_empty},
               {"layers", Look::number},
               {"first", Look::text, Table::unless_empty},
               {"last", Look::text, Table::unless_empty},
               {"compute", Look::number},
               {"transfer", Look::number},
               {"", Look::bar},
               {"memory", Look::number},
               {"headroom", Look::number}});
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const auto& [type, host, layers] = stages[i];
    const StageCost& stage = cost.stages[i];
    const double load = cost.bottleneck_s() > 0 ? stage.time_s() / cost.bottleneck_s() : 0;
    table.add({std::to_string(i + 1), host,
               types.size() > 1 && types[type].name != host ? types[type].name : "",
               layers_cell(layers), scenario.names[layers.first - 1],
               scenario.names[layers.last - 1], format_seconds(stage.compute_s),
               stage.transfer_s > 0 ? format_seconds(stage.transfer_s) : "-",
               style.bar(load, bar_width), format_bytes(stage.memory_bytes),
               std::isfinite(stage.headroom_bytes) ? format_bytes(stage.headroom_bytes) : "-"});
  }
  return table.render(style);
}

std::string place_cell(const Place& place) {
  const std::string host = place.host.empty() ? "" : place.host + ", ";
  if (place.device != "cpu") return host + place.device;
  return host + (place.cpus.size() == 1 ? "CPU " : "CPUs ") + cpus_text(place.cpus);
}

Json figures_json(const Verdict& verdict, const Figures& figures) {
  Json stages = Json::array();
  for (const StageFigures& stage : figures.stages) {
    const LayerRange& layers = verdict.stages[stages.size()].layers;
    stages.push_back({{"layer_start", layers.first},
                      {"layer_end", layers.last},
                      {"time_s", stage.time_s},
                      {"peak_rss_bytes", whole_bytes(stage.peak_rss_bytes)}});
    if (stage.peak_device_bytes) {
      stages.back()["peak_device_bytes"] = whole_bytes(*stage.peak_device_bytes);
    }
    if (!stage.device_source.empty()) stages.back()["device_bytes_from"] = stage.device_source;
  }
  return {{"bottleneck_s", figures.bottleneck_s},
          {"samples_per_s", verdict.scenario.batch_size / figures.bottleneck_s},
          {"stages", stages}};
}

}  // namespace

Gain gain_of(const Problem& problem, const Stages& stages) {
  const EvenSplit even = compare_with_even_split(problem, stages);
  return {static_cast<int>(even.stages.size()), even.cost.fits, even.cost.bottleneck_s(), even.gain,
          even.noise};
}

std::string describe_gain(const Gain& gain) {
  constexpr double least_shown = 0.0005;
  const std::string split = "an even split over " + counted(gain.hosts, "host");
  if (!gain.fits) return split + " does not fit in memory";
  if (!std::isfinite(gain.share)) return split + " needs a link that has no bandwidth";
  if (std::abs(gain.share) < least_shown) return "none; " + split + " is as fast";
  const std::string text = fmt::format("{:.1f}% more throughput than {} ({})", 100 * gain.share,
                                       split, format_seconds(gain.even_bottleneck_s));
  if (!gain.noise) return text + "; the profile has too few samples to tell its noise";
  return fmt::format("{}, which is {} the profile's noise of {:.1f}%", text,
                     gain.share > *gain.noise ? "larger than" : "within", 100 * *gain.noise);
}

std::string plan_heading(const Scenario& scenario, const Stages& stages) {
  return printable(fmt::format("{}: {} in {}, batch {}", scenario.model_name,
                               counted(scenario.problem.layers(), "layer"),
                               counted(std::ssize(stages), "stage"), scenario.batch_size));
}

std::string throughput_text(double samples_per_s) {
  if (!std::isfinite(samples_per_s)) return "unlimited";
  if (samples_per_s < 999.5) return fmt::format("{:.3g} samples/s", samples_per_s);
  return fmt::format("{:.0f} samples/s", samples_per_s);
}

std::string plan_table(const Scenario& scenario, const Plan& plan, const Style& style) {
  const PipelineCost cost = cost_of(scenario.problem, plan.stages);
  const StageCost& slowest = cost.stages[cost.slowest];
  std::string text = style.bold(plan_heading(scenario, plan.stages)) + "\n\n" +
                     stages_table(scenario, plan.stages, cost, style) + "\n";
  const auto add = [&](const char* title, const std::string& line) {
    text += fmt::format("{:<12}{}\n", title, line);
  };
  add("Bottleneck", fmt::format("{}, the {} of stage {}", format_seconds(cost.bottleneck_s()),
                                slowest.transfer_s > slowest.compute_s ? "transfer" : "compute",
                                cost.slowest + 1));
  add("Throughput", throughput_text(scenario.batch_size / cost.bottleneck_s()));
  add("Latency", format_seconds(cost.latency_s));
  add("Gain", describe_gain(gain_of(scenario.problem, plan.stages)));
  if (plan.bound_s) add("Search", describe_gap(scenario, plan));
  return text;
}

std::string verify_table(const Verdict& verdict, const Style& style) {
  const Scenario& scenario = verdict.scenario;
  Table table({{"stage", Look::number},
               {"layers", Look::number},
               {"on"},
               {""},
               {"predicted", Look::number},
               {"measured", Look::number},
               {"error", Look::number}});
  const auto add = [&](std::vector<std::string> cells, const char* what, double predicted,
                       double measured, const auto& format) {
    cells.resize(3);
    cells.insert(cells.end(),
                 {what, format(predicted), format(measured), format_error(predicted, measured)});
    table.add(std::move(cells));
  };
  for (std::size_t i = 0; i < verdict.stages.size(); ++i) {
    const StageFigures& predicted = verdict.predicted.stages[i];
    const StageFigures& measured = verdict.measured.stages[i];
    add({std::to_string(i + 1), layers_cell(verdict.stages[i].layers),
         place_cell(verdict.places[i])},
        "time", predicted.time_s, measured.time_s, format_seconds);
    add({}, "peak RSS", predicted.peak_rss_bytes, measured.peak_rss_bytes, format_bytes);
    if (predicted.peak_device_bytes && measured.peak_device_bytes) {
      add({}, measured.device_source == "driver" ? "device memory" : "device memory*",
          *predicted.peak_device_bytes, *measured.peak_device_bytes, format_bytes);
    }
  }
  const double predicted_s = verdict.predicted.bottleneck_s;
  const double measured_s = verdict.measured.bottleneck_s;
  add({"all"}, "bottleneck", predicted_s, measured_s, format_seconds);
  add({}, "throughput", scenario.batch_size / predicted_s, scenario.batch_size / measured_s,
      throughput_text);
  const bool lacks_context =
      std::ranges::count(verdict.measured.stages, "allocator", &StageFigures::device_source) > 0;
  return fmt::format(
      "{}\n\n{}\n{}{} microbatches were timed. The outputs of {} more {} the unsplit chain's.\n",
      style.bold(plan_heading(scenario, verdict.stages)), table.render(style),
      lacks_context ? "* The driver does not tell a process's memory here, so this is what the "
                      "allocator reserved, plus the profile's context.\n"
                    : "",
      verdict.timed_microbatches, checked_microbatches,
      verdict.difference.empty() ? "match" : style.red("do not match"));
}

std::string verify_json(const Verdict& verdict) {
  Json places = Json::array();
  for (const Place& place : verdict.places) {
    places.push_back(
        {{"device", place.device}, {"threads", place.threads}, {"cpus", cpus_text(place.cpus)}});
    if (!place.host.empty()) places.back()["host"] = place.host;
  }
  return json_text({{"predicted", figures_json(verdict, verdict.predicted)},
                    {"measured", figures_json(verdict, verdict.measured)},
                    {"places", places},
                    {"microbatches", verdict.timed_microbatches},
                    {"outputs_match", verdict.difference.empty()}});
}

}  // namespace shardprof
