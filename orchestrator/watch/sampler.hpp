// Takes the timeline in a thread of the orchestrator, so that the workers do nothing for it.
#pragma once

#include <thread>

#include "common/gpu_monitor.hpp"
#include "orchestrator/results/timeline.hpp"
#include "orchestrator/watch/sweep_log.hpp"

namespace shardprof {

class Sampler {
 public:
  Sampler(const SweepLog& log, std::optional<GpuMonitor> gpu);

  Timeline finish();

 private:
  void run(const std::stop_token& stop);

  const SweepLog& log_;
  std::optional<GpuMonitor> gpu_;
  Timeline timeline_;
  std::jthread thread_;
};

}  // namespace shardprof
