#include "worker/runtimes/cuts/as_json.hpp"

#include <nlohmann/json.hpp>

#include "worker/runtimes/cuts/cuts.hpp"

namespace shardprof {
namespace {

using nlohmann::json;

Outline read_outline(const json& given) {
  Outline outline{.modules = given.at("modules")};
  for (const json& call : given.at("calls")) {
    outline.calls.push_back({call.at("module"),
                             call.at("type"),
                             call.at("parent"),
                             {call.at("begin"), call.at("end")},
                             call.value("guarded", false)});
  }
  outline.calls = with_implied_calls(outline.calls);
  for (const json& barrier : given.at("barriers"))
    outline.barriers.push_back({barrier.at("first"), barrier.at("last"), barrier.at("reason")});
  for (const json& step : given.at("steps")) {
    outline.steps.push_back({step.at("op"), step.at("work"), step.at("has_weights"),
                             step.at("weight"), step.at("reads"), step.at("module"),
                             step.at("weights_bytes")});
  }
  for (const json& flow : given.at("flows"))
    outline.flows.push_back({flow.at("from"), flow.at("readers"), flow.at("size")});
  for (const auto& [path, step] : given.at("weights").items())
    outline.weights[path] = step.is_null() ? std::nullopt : std::optional(step.get<std::size_t>());
  return outline;
}

json layer_json(const PlannedLayer& layer) {
  const Structure& structure = layer.structure;
  return {{"begin", layer.begin},
          {"name", layer.name},
          {"kind", layer.kind},
          {"modules", layer.modules},
          {"heaviest_module", layer.heaviest_module},
          {"structure",
           {{"module", structure.module},
            {"blocks", structure.blocks},
            {"mid_block", structure.mid_block},
            {"holds", structure.holds}}}};
}

}  // namespace

std::string answer_on_cuts(const std::string& question) {
  const json asked = json::parse(question);
  const Outline outline = read_outline(asked.at("outline"));
  if (!asked.contains("at")) {
    json obstacles = json::object();
    for (const std::string& module : outline.modules)
      obstacles[module] = obstacle_before(outline, module);
    return json{{"obstacles", obstacles}}.dump();
  }
  const Starts named = cut_at_names(outline, asked.at("at"));
  const CutPlan plan =
      choose_layers(outline, granularity_of(asked.at("granularity"), !named.empty()), named);
  json layers = json::array();
  for (const PlannedLayer& layer : plan.layers) layers.push_back(layer_json(layer));
  return json{{"layers", layers}, {"warnings", plan.warnings}}.dump();
}

}  // namespace shardprof
