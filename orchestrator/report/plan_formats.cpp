#include <fmt/format.h>

#include "common/text.hpp"
#include "orchestrator/io/json.hpp"
#include "orchestrator/plan/even_split.hpp"
#include "orchestrator/report/plan_view.hpp"

namespace shardprof {
namespace {

std::string host_list(const Stages& stages) {
  return yaml::emit(yaml::list_of(stages, [](const Stage& stage) {
    yaml::Node entry;
    entry.set(stage.host,
              yaml::list_of(std::array{stage.layers.first, stage.layers.last}, yaml::integer));
    return entry;
  }));
}

std::string partition_text(const Stages& stages) {
  return join(stages, ",", [](const Stage& stage) {
    return fmt::format("{},{}", stage.layers.first, stage.layers.last);
  });
}

std::string split_spec(const Scenario& scenario, const Stages& stages) {
  std::string text = "from torch.distributed.pipelining import SplitPoint\n\nsplit_spec = {\n";
  for (std::size_t i = 1; i < stages.size(); ++i) {
    // A string in JSON is one in Python too.
    const Json name = scenario.structure[stages[i].layers.first - 1].module;
    text += fmt::format("    {}: SplitPoint.BEGINNING,\n", trim(json_text(name)));
  }
  return text + "}\n";
}

std::string device_map(const Scenario& scenario, const Stages& stages) {
  Json map = Json::object();
  for (std::size_t i = 0; i < stages.size(); ++i) {
    for (int layer = stages[i].layers.first; layer <= stages[i].layers.last; ++layer) {
      for (const std::string& name : scenario.structure[layer - 1].holds) map[name] = i;
    }
  }
  return json_text(map);
}

std::string block_counts(const Scenario& scenario, const Stages& stages) {
  return join(stages, ",", [&](const Stage& stage) {
    int blocks = 0;
    for (int layer = stage.layers.first; layer <= stage.layers.last; ++layer) {
      blocks += scenario.structure[layer - 1].blocks;
    }
    return std::to_string(blocks);
  });
}

Json bytes_json(double bytes) { return bytes == unlimited ? Json() : Json(whole_bytes(bytes)); }

Json even_split_json(const EvenSplit& even) {
  return {{"partition", partition_text(even.stages)},
          {"fits", even.cost.fits},
          {"bottleneck_s", even.cost.bottleneck_s()},
          {"gain", even.gain},
          {"noise", even.noise ? Json(*even.noise) : Json()},
          {"beyond_noise", even.noise ? Json(even.gain > *even.noise) : Json()}};
}

}  // namespace

std::string plan_json(const Scenario& scenario, const Plan& plan) {
  const PipelineCost cost = cost_of(scenario.problem, plan.stages);
  Json stages = Json::array();
  for (const auto& [type, host, layers] : plan.stages) {
    const StageCost& stage = cost.stages[stages.size()];
    stages.push_back({{"host", host},
                      {"type", scenario.problem.types[type].name},
                      {"layer_start", layers.first},
                      {"layer_end", layers.last},
                      {"name_start", scenario.names[layers.first - 1]},
                      {"name_end", scenario.names[layers.last - 1]},
                      {"time_s", stage.time_s()},
                      {"compute_s", stage.compute_s},
                      {"transfer_s", stage.transfer_s},
                      {"memory_bytes", bytes_json(stage.memory_bytes)},
                      {"headroom_bytes", bytes_json(stage.headroom_bytes)}});
  }
  const double bottleneck_s = cost.bottleneck_s();
  return json_text(
      {{"model_name", scenario.model_name},
       {"batch_size", scenario.batch_size},
       {"bottleneck_s", bottleneck_s},
       {"samples_per_s", scenario.batch_size / bottleneck_s},
       {"latency_s", cost.latency_s},
       {"exact", !plan.bound_s},
       {"lower_bound_s", std::min(bottleneck_s, plan.bound_s.value_or(bottleneck_s))},
       {"stages", stages},
       {"even_split", even_split_json(compare_with_even_split(scenario.problem, plan.stages))}});
}

std::string plan_for_consumer(const Scenario& scenario, const Stages& stages,
                              const std::string& format) {
  if (format == "pipeedge") return host_list(stages);
  if (format == "pt") return partition_text(stages) + "\n";
  if (format == "split-spec") return split_spec(scenario, stages);
  if (format == "device-map") return device_map(scenario, stages);
  if (format == "vllm") return "VLLM_PP_LAYER_PARTITION=" + block_counts(scenario, stages) + "\n";
  const auto size = [](const Stage& stage) { return std::to_string(stage.layers.size()); };
  return "[" + join(stages, ",", size) + "]\n";
}

}  // namespace shardprof
