// Plays a step of training through its schedule. It takes only numbers.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "common/schedule.hpp"

namespace shardprof {

struct StageWork {
  // For each microbatch:
  double forward_s = 0;
  double backward_s = 0;
  // Once in a step, in this order:
  double reduce_s = 0;  // of its gradients with those of the other replicas
  double optimizer_s = 0;
  // The link to the next stage carries one microbatch at a time each way, while both compute.
  double transfer_s = 0;
  double gradient_transfer_s = 0;
};

/// Stages that add up the gradients of weights which they all hold, once all have them.
struct Exchange {
  std::vector<std::size_t> stages;
  double seconds = 0;
};

struct Played {
  double step_s = 0;
  std::vector<double> optimizer_start_s;  // by stage
};

using PassWatcher =
    std::function<void(std::size_t stage, ScheduledPass pass, double start_s, double end_s)>;

Played play(Schedule schedule, int microbatches, std::span<const StageWork> stages,
            const std::vector<Exchange>& exchanges, const PassWatcher& watch = {});

}  // namespace shardprof
