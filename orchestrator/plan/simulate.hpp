// The simulator times a list of actions. It knows no workload, and takes only numbers.
#pragma once

#include <span>
#include <vector>

#include "common/schedule.hpp"

namespace shardprof {

struct Simulation {
  struct Span {
    double start_s = 0;
    double end_s = 0;
  };

  std::vector<Span> actions;
  std::vector<double> busy_s;  // How long each resource has worked.
  double end_s = 0;
};

/// `seconds` has the duration of each action. Every action starts as early as it can.
Simulation simulate(std::span<const Action> actions, std::span<const double> seconds);

}  // namespace shardprof
