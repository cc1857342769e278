// The three files of PipeEdge's scheduler: planning from them, and adding to them.
#pragma once

#include "orchestrator/model/model_source.hpp"
#include "orchestrator/plan/scenario.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// What to look up in PipeEdge's three files.
struct PipeEdgeQuestion {
  std::string model_name = default_model;
  std::string dtype = "torch.float32";
  int batch_size = default_batch_size;
  std::string models_file = "models.yml";
  std::string types_file = "device_types.yml";
  std::string devices_file = "devices.yml";
};

Scenario scenario_from_pipeedge(const PipeEdgeQuestion& question, const QueueDepths& queues,
                                std::vector<std::string>& warnings);

// The entries of PipeEdge's models.yml and device_types.yml. Each function takes the file's top
// level and leaves the rest of it as it is. It throws `BadValue` where it may not make the change.

/// True if it replaced an entry.
bool add_model(yaml::Node& models, const Results& whole, bool overwrite);

struct DeviceType {
  std::string name;
  std::optional<double> memory_mb;  // a new type needs both
  std::optional<double> bandwidth_mbps;
};

/// A lone host has no link, which these files can only say with a bandwidth of 0.
DeviceType device_type_of(const ClusterType& type);

/// True if it replaced a profile.
bool add_device_profile(yaml::Node& types, const DeviceType& type, const Results& whole,
                        bool overwrite);

/// Creates or replaces the file with what one of those makes of it, and returns what that does.
bool edit_yaml_file(const std::string& path, const std::function<bool(yaml::Node&)>& edit);

}  // namespace shardprof
