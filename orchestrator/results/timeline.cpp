#include "orchestrator/results/timeline.hpp"

#include <algorithm>
#include <cmath>

#include "common/limits.hpp"
#include "orchestrator/io/tensor_yaml.hpp"
#include "orchestrator/results/distinct_weights.hpp"

namespace shardprof {

using yaml::Node;

Node timeline_to_yaml(const Timeline& timeline) {
  Node node;
  const auto add = [&](const char* key, const auto& of_moment) {
    node.set(key, yaml::list_of(timeline, of_moment));
  };
  const auto rounded = [](double value) { return yaml::number(std::round(value * 1e3) / 1e3); };
  const auto bytes = [](double value) { return bytes_to_yaml(whole_bytes(value)); };
  add("time", [&](const Moment& at) { return rounded(at.time_s); });
  add("layer_start", [](const Moment& at) { return yaml::integer(at.layers.first); });
  add("layer_end", [](const Moment& at) { return yaml::integer(at.layers.last); });
  add("phase", [](const Moment& at) { return yaml::text(at.phase); });
  add("busy_cpus", [&](const Moment& at) { return rounded(at.busy_cpus); });
  add("process_bytes", [&](const Moment& at) { return bytes(at.process_bytes); });
  add("system_bytes", [&](const Moment& at) { return bytes(at.system_bytes); });
  // A reading that the device failed to give is left out or, within a list, null.
  const auto add_readings = [&](const char* key, auto field, const auto& to_node) {
    if (std::ranges::none_of(timeline, [&](const Moment& at) { return (at.*field).has_value(); }))
      return;
    add(key, [&](const Moment& at) { return at.*field ? to_node(*(at.*field)) : Node(); });
  };
  add_readings("gpu_percent", &Moment::gpu_percent, rounded);
  add_readings("gpu_bytes", &Moment::gpu_bytes, bytes);
  return node;
}

Timeline read_timeline(const Node& node) {
  Timeline timeline(node.section("time").as_list().size());
  for (std::size_t i = 0; i < timeline.size(); ++i) {
    const auto entry = [&](const char* key) -> const Node& {
      const Node& list = node.at(key);
      if (list.as_list().size() != timeline.size()) list.reject("as long as time");
      return list.items[i];
    };
    const auto layer = [&](const char* key) {
      return static_cast<int>(entry(key).as_int(1, limits::layers));
    };
    timeline[i] = {.time_s = entry("time").as_quantity(),
                   .layers = {layer("layer_start"), layer("layer_end")},
                   .phase = entry("phase").as_text(),
                   .busy_cpus = entry("busy_cpus").as_quantity(),
                   .process_bytes = entry("process_bytes").as_quantity(),
                   .system_bytes = entry("system_bytes").as_quantity()};
    const auto reading = [&](const char* key) -> std::optional<double> {
      if (node.find(key) == nullptr || entry(key).kind == Node::Kind::null) return std::nullopt;
      return entry(key).as_quantity();
    };
    timeline[i].gpu_percent = reading("gpu_percent");
    timeline[i].gpu_bytes = reading("gpu_bytes");
  }
  return timeline;
}

}  // namespace shardprof
