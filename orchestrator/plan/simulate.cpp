#include "orchestrator/plan/simulate.hpp"

namespace shardprof {

Simulation simulate(std::span<const Action> actions, std::span<const double> seconds) {
  Simulation found{.actions = std::vector<Simulation::Span>(actions.size())};
  Simulator simulator;
  for (std::size_t i = 0; i < actions.size(); ++i) {
    const Action& action = actions[i];
    const double ready_s = action.after == Action::none ? 0 : found.actions[action.after].end_s;
    found.actions[i] = simulator.run(action, ready_s, seconds[i]);
    found.end_s = std::max(found.end_s, found.actions[i].end_s);
    if (action.resource == Action::none) continue;
    if (action.resource >= std::ssize(found.busy_s)) found.busy_s.resize(action.resource + 1);
    found.busy_s[action.resource] += seconds[i];
  }
  return found;
}

}  // namespace shardprof
