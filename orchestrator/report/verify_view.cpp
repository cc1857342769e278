#include "orchestrator/report/verify_view.hpp"

#include <fmt/format.h>

#include "orchestrator/io/json.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/report/plan_view.hpp"
#include "orchestrator/terminal/table.hpp"

namespace shardprof {
namespace {

using Look = Table::Look;

std::string place_cell(const Place& place) {
  const std::string host = place.host.empty() ? "" : place.host + ", ";
  if (place.device != "cpu") return host + place.device;
  return host + (place.cpus.size() == 1 ? "CPU " : "CPUs ") + cpus_text(place.cpus);
}

Json figures_json(const Scenario& scenario, const Verdict& verdict, const Figures& figures) {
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
          {"samples_per_s", scenario.batch_size / figures.bottleneck_s},
          {"stages", stages}};
}

}  // namespace

std::string verify_table(const Scenario& scenario, const Verdict& verdict, const Style& style) {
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
      verdict.timed_microbatches, verdict.checked_microbatches,
      verdict.outputs_match ? "match" : style.red("do not match"));
}

std::string verify_json(const Scenario& scenario, const Verdict& verdict) {
  Json places = Json::array();
  for (const Place& place : verdict.places) {
    places.push_back(
        {{"device", place.device}, {"threads", place.threads}, {"cpus", cpus_text(place.cpus)}});
    if (!place.host.empty()) places.back()["host"] = place.host;
  }
  return json_text({{"predicted", figures_json(scenario, verdict, verdict.predicted)},
                    {"measured", figures_json(scenario, verdict, verdict.measured)},
                    {"places", places},
                    {"microbatches", verdict.timed_microbatches},
                    {"outputs_match", verdict.outputs_match}});
}

}  // namespace shardprof
