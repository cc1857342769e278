#pragma once

#include <vector>

#include "orchestrator/results/results.hpp"
#include "orchestrator/sweep/executor.hpp"

namespace shardprof {

/// One range to measure.
struct Job {
  enum class State { waiting, running, done, failed, blocked };

  LayerRange range;
  bool as_layer = false;  // its row goes in `profile_data`
  bool as_range = false;  // in `ranges`; a range of one layer can be both
  std::vector<double> samples_s;

  State state = State::waiting;
  int warmups_left = 0;
  double last_pass_s = 0;  // 0 before the first
  ShardMemory memory;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
};

struct Modes {
  bool individual = false;
  bool cumulative = false;
  bool range = false;
};

/// The jobs that those modes ask for, in the order in which to run them. Those that are complete in
/// `earlier` are left out, and those that it has begun keep their samples.
std::vector<Job> plan_jobs(const Modes& modes, const LayerRange& layers, const Results* earlier);

}  // namespace shardprof
