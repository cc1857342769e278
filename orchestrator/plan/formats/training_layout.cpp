#include "orchestrator/plan/formats/training_layout.hpp"

#include <fmt/format.h>

#include "orchestrator/base/json.hpp"
#include "orchestrator/plan/formats/consumers.hpp"

namespace shardprof {
namespace {

std::string megatron_flags(const Scenario& scenario, const Stages& stages) {
  const std::string layout = join(stages, "|", [&](const Stage& stage) {
    const int blocks = blocks_in(scenario, stage.layers);
    return blocks > 1 ? fmt::format("t*{}", blocks) : std::string(blocks, 't');
  });
  const bool recomputes = scenario.problem.step->recompute == Recompute::always;
  return fmt::format(
      "--pipeline-model-parallel-layout 'E{}L' --pipeline-model-parallel-size {} "
      "--micro-batch-size {} --global-batch-size {}{}{}\n",
      layout, scenario.problem.hosts_for(stages.size()), scenario.batch_size,
      samples_in_step(scenario),
      scenario.layout.degree > 1
          ? fmt::format(" --tensor-model-parallel-size {}", scenario.layout.degree)
          : "",
      recomputes
          ? " --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
          : "");
}

/// torchtitan keeps only a model's own children, and the members of its lists, by name.
bool has_titan_names(const std::vector<Structure>& layers) {
  const auto is_shallow = [](const std::string& name) {
    const std::vector<std::string> parts = split(name, '.');
    return parts.size() == 1 || (parts.size() == 2 && parse_integer(parts[1]));
  };
  return std::ranges::any_of(layers, [](const Structure& one) { return !one.holds.empty(); }) &&
         std::ranges::all_of(layers, [&](const Structure& layer) {
           return std::ranges::all_of(layer.holds, is_shallow);
         });
}

std::string torchtitan_parts(const Scenario& scenario, const Stages& stages) {
  const bool keeps_names = has_titan_names(scenario.structure);
  int block = 0;
  std::string text = "pipeline_parallel_module_fqns_per_model_part = [\n";
  for (const Stage& stage : stages) {
    std::vector<std::string> names;
    if (keeps_names) {
      for (int layer = stage.layers.first; layer <= stage.layers.last; ++layer)
        std::ranges::copy(scenario.structure[layer - 1].holds, std::back_inserter(names));
    } else {
      if (&stage == &stages.front()) names.emplace_back("tok_embeddings");
      for (int left = blocks_in(scenario, stage.layers); left > 0; --left)
        names.push_back(fmt::format("layers.{}", block++));
      // Its releases differ in what they call the head, and it passes over a name that it lacks.
      if (&stage == &stages.back()) names.insert(names.end(), {"norm", "lm_head", "output"});
    }
    // A string in JSON is one in Python and in TOML too.
    text += "    [" +
            join(names, ", ", [](const std::string& name) { return trim(json_text(name)); }) +
            "],\n";
  }
  text += "]\n";
  if (scenario.layout.degree > 1)
    text += fmt::format("tensor_parallel_degree = {}\n", scenario.layout.degree);
  if (scenario.problem.step->schedule != Schedule::interleaved) return text;
  return text +
         fmt::format(
             "pipeline_parallel_degree = {}\npipeline_parallel_schedule = \"Interleaved1F1B\"\n",
             scenario.problem.hosts_for(stages.size()));
}

}  // namespace

std::string training_layout(const Scenario& scenario, const Stages& stages,
                            const std::string& format) {
  if (format == "megatron") return megatron_flags(scenario, stages);
  if (format == "torchtitan") return torchtitan_parts(scenario, stages);
  const auto end = [](const Stage& stage) { return std::to_string(stage.layers.last); };
  return "[0, " + join(stages, ", ", end) + "]\n";
}

std::vector<std::string> training_advice(const Scenario& scenario, const Stages& stages,
                                         const std::string& format) {
  const Step& step = scenario.problem.step.value();
  std::vector<std::string> advice;
  const std::set<int> recomputing = recomputing_stages(scenario.problem, stages);
  if (!recomputing.empty() && (format != "megatron" || step.recompute != Recompute::always)) {
    advice.push_back(fmt::format(
        "the plan has stage{} {} recompute each layer's activations, so turn checkpointing on",
        recomputing.size() > 1 ? "s" : "",
        join(recomputing, ", ", [](int stage) { return std::to_string(stage + 1); })));
  }
  if (step.replicas > 1) {
    advice.push_back(fmt::format("the plan is for {} replicas of these stages, with {} each",
                                 step.replicas, counted(step.microbatches, "microbatch")));
  }
  return advice;
}

std::int64_t samples_in_step(const Scenario& scenario) {
  const Step& step = scenario.problem.step.value();
  return std::int64_t{scenario.batch_size} * step.microbatches * step.replicas;
}

}  // namespace shardprof
