// The three files of PipeEdge's scheduler, under its cost model.
#pragma once

#include "orchestrator/scenario/scenario.hpp"

namespace shardprof {

constexpr const char* default_model = "google/vit-base-patch16-224";
constexpr int default_batch_size = 8;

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

}  // namespace shardprof
