#include "orchestrator/pipeline/figures.hpp"

#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {

namespace {

Problem without_links(Problem problem) {
  for (HostType& type : problem.types) {
    type.capacity.bytes_per_s = unlimited;
    type.capacity.latency_s = 0;
  }
  return problem;
}

}  // namespace

Figures predicted_figures(const Scenario& scenario, const Stages& stages, Transfers transfers) {
  const Problem profiled =
      transfers == Transfers::free ? without_links(scenario.as_profiled) : scenario.as_profiled;
  std::optional<Serving> serving;
  if (scenario.generation) serving.emplace(profiled, *scenario.generation, scenario.groups);
  const Problem& problem = serving ? serving->step() : profiled;
  const PipelineCost cost = cost_of(problem, stages);
  Figures figures{cost.bottleneck_s()};
  if (serving) figures.tokens = token_cost(profiled, *scenario.generation, scenario.groups, stages);
  for (std::size_t i = 0; i < stages.size(); ++i) {
    StageFigures stage{cost.stages[i].compute_s, cost.stages[i].memory_bytes};
    const Results& profile = scenario.profiles[stages[i].type];
    const StageModel model = model_of(problem, stages[i]);
    if (profile.under_llama_cpp()) {
      stage.time_s = model.compute_s();  // with its transfers, which cannot be timed apart
      stage.buffers = {static_cast<double>(model.weights_bytes()), model.largest_pass_bytes()};
    } else if (profile.is_accelerated()) {
      stage.peak_device_bytes = model.device_bytes();
      // Its weights are all on the host before they move.
      stage.peak_rss_bytes =
          model.buffer_bytes() +
          static_cast<double>(profile.runtime.resident_bytes.value_or(0) +
                              sum_layers(profile, stages[i].layers).memory_bytes);
    }
    if (serving) stage.prefill_s = model_of(serving->prefill(), stages[i]).compute_s();
    stage.cache_bytes = cost.stages[i].cache_bytes;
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
    if (!scenario.llama_hosts.empty())
      stage.buffers = {static_cast<double>(run[i].weights_bytes),
                       static_cast<double>(run[i].compute_bytes)};
    // While its queue fills or drains, a stage can run faster than the pipeline does.
    figures.bottleneck_s =
        std::max(figures.bottleneck_s, scenario.generation ? stage.time_s : run[i].period_s);
    stage.prefill_s = summarise(run[i].generated.prefill_s).p50;
    stage.cache_bytes = static_cast<double>(run[i].cache_bytes);
    figures.stages.push_back(stage);
  }
  if (!scenario.generation) return figures;
  const msg::Generated& times = run.front().generated;
  const double tpot_s = times.tpot_s.empty() ? std::nan("") : summarise(times.tpot_s).p50;
  figures.tokens = {summarise(times.ttft_s).p50, tpot_s, scenario.generation->users / tpot_s};
  return figures;
}

}  // namespace shardprof
