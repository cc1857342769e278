#include <fmt/format.h>

#include <cmath>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/plan/even_split.hpp"
#include "orchestrator/report/plan_view.hpp"
#include "orchestrator/terminal/table.hpp"

namespace shardprof {
namespace {

using Look = Table::Look;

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

std::string describe_gain(const EvenSplit& even) {
  constexpr double least_shown = 0.0005;
  const std::string split = "an even split over " + counted(std::ssize(even.stages), "host");
  if (!even.cost.fits) return split + " does not fit in memory";
  if (!std::isfinite(even.gain)) return split + " needs a link that has no bandwidth";
  if (std::abs(even.gain) < least_shown) return "none; " + split + " is as fast";
  const std::string gain = fmt::format("{:.1f}% more throughput than {} ({})", 100 * even.gain,
                                       split, format_seconds(even.cost.bottleneck_s()));
  if (!even.noise) return gain + "; the profile has too few samples to tell its noise";
  return fmt::format("{}, which is {} the profile's noise of {:.1f}%", gain,
                     even.gain > *even.noise ? "larger than" : "within", 100 * *even.noise);
}

}  // namespace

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

std::string describe_gap(const Scenario& scenario, const Plan& plan) {
  const double bottleneck_s = cost_of(scenario.problem, plan.stages).bottleneck_s();
  const std::string start =
      "the problem is too large to search exactly, so this is the best plan found";
  if (bottleneck_s - *plan.bound_s <= 1e-9 * bottleneck_s) {
    return start + "; none has a smaller bottleneck, but one may need fewer hosts or less latency";
  }
  return fmt::format(
      "{}; its bottleneck is proven to be at most {:.2f}% above the best (lower bound: {})", start,
      std::ceil(1e4 * (bottleneck_s / *plan.bound_s - 1)) / 100, format_seconds(*plan.bound_s));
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
  add("Gain", describe_gain(compare_with_even_split(scenario.problem, plan.stages)));
  if (plan.bound_s) add("Search", describe_gap(scenario, plan));
  return text;
}

}  // namespace shardprof
