// The machine during a sweep, as seen from outside the workers.
#pragma once

#include <optional>

#include "orchestrator/io/yaml.hpp"
#include "orchestrator/results/layer_range.hpp"

namespace shardprof {

struct Moment {
  double time_s = 0;  // since the sweep began
  LayerRange layers;  // of the worker whose turn it was
  std::string phase;
  double busy_cpus = 0;  // on average since the moment before
  double process_bytes = 0;
  double system_bytes = 0;
  std::optional<double> gpu_percent;
  std::optional<double> gpu_bytes;
};

using Timeline = std::vector<Moment>;

/// A list per figure, which is far shorter than a map per moment.
yaml::Node timeline_to_yaml(const Timeline& timeline);
Timeline read_timeline(const yaml::Node& node);

}  // namespace shardprof
