#include "orchestrator/results/timeline.hpp"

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
  if (!timeline.empty() && timeline.front().gpu_bytes) {
    add("gpu_percent", [&](const Moment& at) { return rounded(at.gpu_percent.value_or(0)); });
    add("gpu_bytes", [&](const Moment& at) { return bytes(at.gpu_bytes.value_or(0)); });
  }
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
    if (node.find("gpu_bytes") == nullptr) continue;
    timeline[i].gpu_percent = entry("gpu_percent").as_quantity();
    timeline[i].gpu_bytes = entry("gpu_bytes").as_quantity();
  }
  return timeline;
}

}  // namespace shardprof
