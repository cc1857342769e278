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

/// For a schedule that chooses its next actions by how long the earlier ones have taken.
class Simulator {
 public:
  /// The action starts as early as it can from `ready_s` on.
  Simulation::Span run(const Action& action, double ready_s, double seconds) {
    if (action.resource == Action::none) return {ready_s, ready_s + seconds};
    if (action.resource >= std::ssize(free_s_)) free_s_.resize(action.resource + 1);
    const double start_s = std::max(ready_s, free_s_[action.resource]);
    return {start_s, free_s_[action.resource] = start_s + seconds};
  }

 private:
  std::vector<double> free_s_;
};

/// `seconds` has the duration of each action. Every action starts as early as it can.
Simulation simulate(std::span<const Action> actions, std::span<const double> seconds);

}  // namespace shardprof
