#include "orchestrator/plan/simulate.hpp"

namespace shardprof {

Simulation simulate(std::span<const Action> actions, std::span<const double> seconds) {
  Simulation found{.actions = std::vector<Simulation::Span>(actions.size())};
  std::vector<double> free_s;
  for (std::size_t i = 0; i < actions.size(); ++i) {
    const int resource = actions[i].resource;
    double start_s = actions[i].after == Action::none ? 0 : found.actions[actions[i].after].end_s;
    if (resource >= std::ssize(free_s)) {
      free_s.resize(resource + 1);
      found.busy_s.resize(resource + 1);
    }
    if (resource != Action::none) {
      start_s = std::max(start_s, free_s[resource]);
      free_s[resource] = start_s + seconds[i];
      found.busy_s[resource] += seconds[i];
    }
    found.actions[i] = {start_s, start_s + seconds[i]};
    found.end_s = std::max(found.end_s, start_s + seconds[i]);
  }
  return found;
}

}  // namespace shardprof
