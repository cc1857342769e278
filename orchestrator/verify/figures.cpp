#include "orchestrator/verify/figures.hpp"

#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

/// Of a stage on an accelerator, whose weights are all on the host before they move.
double host_bytes(const Problem& problem, const Results& profile, const LayerRange& layers) {
  const yaml::Node* runtime = profile.runtime.find("resident_bytes");
  return (runtime != nullptr ? runtime->as_quantity() : 0) + buffer_bytes(problem, layers) +
         static_cast<double>(sum_layers(profile, layers).memory_bytes);
}

}  // namespace

Figures predicted_figures(const Scenario& scenario, const Stages& stages, Transfers transfers) {
  const Problem& problem = scenario.as_profiled;
  const PipelineCost cost = cost_of(problem, stages);
  Figures figures{transfers == Transfers::as_planned ? cost.bottleneck_s() : 0};
  for (std::size_t i = 0; i < stages.size(); ++i) {
    StageFigures stage{cost.stages[i].compute_s, cost.stages[i].memory_bytes};
    if (const Results& profile = scenario.profiles[stages[i].type]; profile.is_accelerated()) {
      // Its queues are on the host, and the device holds only the input that it works on.
      stage.peak_device_bytes = cost.stages[i].memory_bytes -
                                buffer_bytes(problem, stages[i].layers) +
                                problem.cut_bytes[stages[i].layers.first - 1];
      stage.peak_rss_bytes = host_bytes(problem, profile, stages[i].layers);
    }
    figures.bottleneck_s = std::max(figures.bottleneck_s, stage.time_s);
    figures.stages.push_back(stage);
  }
  return figures;
}

Figures measured_figures(const Scenario& scenario, const Stages& stages,
                         const std::vector<msg::Streamed>& run) {
  Figures figures;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    StageFigures stage{summarise(run[i].pass_s).p50, static_cast<double>(run[i].peak_rss_bytes)};
    const auto is_counted_with_it = [&](const msg::Streamed& other) {
      return other.driver && other.driver->account == run[i].driver->account;
    };
    if (run[i].driver && std::ranges::count_if(run, is_counted_with_it) == 1) {
      stage.peak_device_bytes = static_cast<double>(run[i].driver->bytes);
      stage.device_source = "driver";
    } else if (run[i].reserved_bytes) {
      // The allocator does not see the context.
      stage.peak_device_bytes = static_cast<double>(*run[i].reserved_bytes) +
                                scenario.as_profiled.types[stages[i].type].capacity.runtime_bytes;
      stage.device_source = "allocator";
    }
    // While its queue fills or drains, a stage can run faster than the pipeline does.
    figures.bottleneck_s = std::max(figures.bottleneck_s, run[i].period_s);
    figures.stages.push_back(stage);
  }
  return figures;
}

}  // namespace shardprof
