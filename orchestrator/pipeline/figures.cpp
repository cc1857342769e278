#include "orchestrator/pipeline/figures.hpp"

#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

/// Adds a later block of a run. The memory stays that of the first, as timing alone takes more.
void add_block(msg::Streamed& all, const msg::Streamed& block) {
  const auto append = [](std::vector<double>& to, const std::vector<double>& more) {
    to.insert(to.end(), more.begin(), more.end());
  };
  append(all.pass_s, block.pass_s);
  append(all.generated.prefill_s, block.generated.prefill_s);
  append(all.generated.ttft_s, block.generated.ttft_s);
  append(all.generated.tpot_s, block.generated.tpot_s);
  if (block.trained.step_s.empty()) return;
  append(all.trained.step_s, block.trained.step_s);
  append(all.trained.forward_s, block.trained.forward_s);
  append(all.trained.optimizer_s, block.trained.optimizer_s);
  all.peak_rss_bytes = block.peak_rss_bytes;  // here it takes less than a step
}

}  // namespace

Problem problem_as_run(const Scenario& scenario, const Stages& stages, Transfers transfers,
                       bool is_one_machine) {
  Problem problem = scenario.as_profiled;
  problem.is_one_machine = is_one_machine;
  if (problem.step) {
    problem.step->replicas = 1;
    problem.step->recomputing = recomputing_stages(scenario.problem, stages);
  }
  for (std::size_t type = 0; transfers == Transfers::free && type < problem.types.size(); ++type) {
    Capacity& capacity = problem.types[type].capacity;
    capacity.bytes_per_s = unlimited;
    capacity.latency_s = 0;
    capacity.set_hand_over(scenario.profiles[type].runtime.hand_over);
  }
  return problem;
}

Figures predicted_figures(const Scenario& scenario, const Problem& as_run, const Stages& stages,
                          Block block) {
  std::optional<Serving> serving;
  if (scenario.generation) serving.emplace(as_run, *scenario.generation, scenario.groups);
  const Problem& problem = serving ? serving->step() : as_run;
  const PipelineCost cost = cost_of(problem, stages, block);
  Figures figures{
      .bottleneck_s = cost.bottleneck_s(),
      .intervals = serving ? intervals_of(*serving, stages) : intervals_of(problem, stages),
      .step_s = cost.step_s};
  if (serving) {
    const double tpot_s = serving->time_per_token().seconds(stages, block);
    figures.tokens = {serving->time_to_first_token().seconds(stages, block), tpot_s,
                      scenario.generation->users / tpot_s};
  }
  const std::vector<StageModel> prefills =
      serving ? models_of(serving->prefill(), stages, block) : std::vector<StageModel>();
  for (std::size_t i = 0; i < stages.size(); ++i) {
    StageFigures stage{cost.stages[i].compute_s - cost.stages[i].hand_over_s,
                       cost.stages[i].memory_bytes};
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
                              sum_layers(as_measured(profile), stages[i].layers).memory_bytes);
    }
    if (const auto& training = cost.stages[i].training) {
      stage.forward_s = training->work.forward_s - cost.stages[i].hand_over_s / 2;
      stage.optimizer_s = training->work.optimizer_s;
      stage.recomputes = training->recomputes;
      if (stage.peak_device_bytes)
        stage.peak_device_bytes = cost.stages[i].memory_bytes - model.training_buffer_bytes();
    }
    if (serving) stage.prefill_s = prefills[i].compute_s() - prefills[i].hand_over_s();
    stage.cache_bytes = cost.stages[i].cache_bytes;
    figures.stages.push_back(stage);
  }
  return figures;
}

std::vector<Workload> reference_workloads(const Scenario& scenario, const Stages& stages) {
  const Results& profile = scenario.profiles[stages.front().type];
  if (!scenario.generation) return {profile.workload()};
  const Generation& asked = *scenario.generation;
  std::vector<Workload> chosen{Workload::decode(1, asked.context), Workload::prefill(asked.prompt)};
  for (Workload& own : chosen) {
    std::int64_t longest = 0;
    for (const Workload& point : profile.workloads()) {
      if (point.kind == own.kind && point.batch == 1 && point.context <= own.context)
        longest = std::max(longest, point.context);
    }
    if (longest == 0) continue;
    own = own.kind == Workload::Kind::prefill ? Workload::prefill(longest)
                                              : Workload::decode(1, longest);
  }
  return chosen;
}

Figures figures_after_drift(const Scenario& scenario, Problem as_run, const Stages& stages,
                            const std::vector<AloneTimes>& blocks) {
  const std::vector<Workload> workloads = reference_workloads(scenario, stages);
  for (std::size_t index = 0; index < workloads.size(); ++index) {
    const Workload& workload = workloads[index];
    Problem alone = workload.generates() ? problem_at(as_run, workload) : as_run;
    alone.is_one_machine = false;
    for (std::size_t i = 0; i < stages.size(); ++i) {
      std::vector<double> times_s;
      times_s.reserve(blocks.size());
      for (const AloneTimes& block : blocks) times_s.push_back(block.at(i).at(index));
      const StageModel model = model_of(alone, stages[i]);
      const double drift = summarise(times_s).p50 / (model.compute_s() - model.hand_over_s());
      for (int layer = stages[i].layers.first; layer <= stages[i].layers.last; ++layer) {
        LayerCost& cost = as_run.types[stages[i].type].capacity.layers[layer - 1];
        (workload.kind == Workload::Kind::prefill ? cost.prefill_swings : cost.swings) = {drift};
      }
    }
  }
  return predicted_figures(scenario, as_run, stages, 0);
}

Figures measured_figures(const Scenario& scenario, const Stages& stages, const Streams& blocks) {
  std::vector<msg::Streamed> run = blocks.front();
  for (const std::vector<msg::Streamed>& block : std::span(blocks).subspan(1)) {
    for (std::size_t i = 0; i < run.size(); ++i) add_block(run[i], block[i]);
  }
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
    figures.bottleneck_s = std::max(figures.bottleneck_s, stage.time_s);
    stage.prefill_s = summarise(run[i].generated.prefill_s).p50;
    stage.cache_bytes = static_cast<double>(run[i].cache_bytes);
    stage.forward_s = summarise(run[i].trained.forward_s).p50;
    stage.optimizer_s = summarise(run[i].trained.optimizer_s).p50;
    figures.stages.push_back(stage);
  }
  const auto median_of = [&](const char* key, const std::vector<double>& samples_s) {
    if (samples_s.empty()) return std::nan("");
    return summarise(figures.samples_s[key] = samples_s).p50;
  };
  if (scenario.problem.step) {
    figures.step_s = median_of("step_s", run.front().trained.step_s);
  } else if (scenario.generation) {
    const msg::Generated& times = run.front().generated;
    const double tpot_s = median_of("tpot_s", times.tpot_s);
    figures.tokens = {median_of("ttft_s", times.ttft_s), tpot_s,
                      scenario.generation->users / tpot_s};
  } else {
    // While its queue fills or drains, a stage can run faster than the pipeline does.
    std::vector<double> periods_s;
    periods_s.reserve(blocks.size());
    for (const std::vector<msg::Streamed>& block : blocks)
      periods_s.push_back(std::ranges::max(block, {}, &msg::Streamed::period_s).period_s);
    figures.bottleneck_s = median_of("bottleneck_s", periods_s);
  }
  return figures;
}

}  // namespace shardprof
