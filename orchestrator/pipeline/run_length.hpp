// How long `verify` runs, and in how many rounds. This takes numbers, and reads no clock.
//
// The baselines and the reference are timed between the rounds. The figures are medians over
// the run, so other work that covers less than half of it leaves them alone.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"

namespace shardprof {

class RunLength {
 public:
  struct Run {
    std::optional<int> asked;  // The user wants so many units timed.
    bool has_baselines = false;
    bool keeps_stages = true;
  };

  RunLength(const Run& run, const RunUnit& unit);

  /// Returns how many units are timed in that round, counted from 0.
  int size_of(int round) const;

  /// It is given the rounds so far, and what the plan and each baseline have measured in them.
  bool is_enough(int rounds, const std::vector<Figures>& measured) const;

 private:
  int timed_ = 0;  // So many are timed in the least rounds.
  int least_rounds_ = 1;
  int most_rounds_ = 1;
};

}  // namespace shardprof
