// A planning problem, with what is known of the model beyond its costs.
#pragma once

#include "orchestrator/plan/problem.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// How many batches wait or travel on either side of a stage.
struct QueueDepths {
  int in = 2;
  int out = 2;
};

struct Scenario {
  Problem problem;
  Problem as_profiled;   // for our own workers, where `problem` is for the plan's consumer
  std::string consumer;  // the format whose consumer that is, if any
  std::vector<bool> states_runtime;  // by type: whether the user has set the runtime's memory
  std::string model_name;
  int batch_size = 0;
  std::vector<std::string> names;    // one per layer; empty where it is not known
  std::vector<Structure> structure;  // one per layer, or none
  bool has_pipeedge_layers = false;
  std::vector<Results> profiles;  // one per type of host; none with PipeEdge's three files
  std::vector<std::string> profile_files;
};

}  // namespace shardprof
