// Finds the placement with the shortest time.
//
// The planner's dynamic programming proposes stages, each of which leaves to the CPU the experts
// that it has no room for. The experts are then dealt out among all the hosts by what each byte
// gains. At last the cuts and the hosts move for as long as the simulated passes get quicker.
#pragma once

#include "orchestrator/plan/workloads/llama/costs.hpp"

namespace shardprof::llama {

struct WeightedPass {
  Workload workload;
  int span = 1;
  double weight = 0;  // The objective counts its time so many times.
};

struct Question {
  Generation generation;
  std::vector<WeightedPass> passes;
  /// Given the passes' times, it returns by what share they are beyond the limits, or 0.
  std::function<double(const std::vector<double>&)> excess;
  std::vector<int> server_threads;
  Corrections corrections;
  Stages stages;  // Unless they are empty, only the experts and the settings are to be chosen.
};

struct Judged {
  Placement placement;
  double lacking_bytes = unlimited;
  double excess = unlimited;
  double seconds = unlimited;

  bool is_allowed() const { return lacking_bytes == 0 && excess == 0; }
  /// It must be quicker by more than `margin`, or else no slower with fewer stages.
  bool is_better_than(const Judged& other, double margin = 1e-9) const;
};

Judged judge(const Cluster& cluster, const Question& question, const Placement& placement);

/// Each of the `settings` must gain a hundredth to be taken over one before it. If nothing is
/// allowed, this returns what comes nearest.
Judged find_placement(const Cluster& cluster, const Question& question,
                      const std::vector<RunSettings>& settings);

/// Whether any placement is allowed, which is quicker to tell.
bool has_placement(const Cluster& cluster, const Question& question,
                   const std::vector<RunSettings>& settings);

}  // namespace shardprof::llama
