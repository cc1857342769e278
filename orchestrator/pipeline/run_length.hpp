// How long `verify` runs, and in how many blocks. This takes numbers, and reads no clock.
//
// Rivals, and the stages alone, are timed between the blocks. The figures are medians over the run,
// so a spell of other work that covers less than half of it leaves them alone.
#pragma once

#include "orchestrator/pipeline/figures.hpp"

namespace shardprof {

class RunLength {
 public:
  struct Run {
    std::optional<int> asked;  // microbatches, steps, or runs of the conversations
    int tokens = 0;            // of each conversation
    bool has_rivals = false;
    bool can_time_alone = true;
  };

  RunLength(const Run& run, const Figures& predicted);

  /// How many are timed in that block, counted from 0.
  int size_of(int block) const;

  /// Given the blocks so far, and what the plan and each rival have measured in them.
  bool is_enough(int blocks, const std::vector<Figures>& measured) const;

 private:
  int timed_ = 0;  // in the least blocks
  int least_blocks_ = 1;
  int most_blocks_ = 1;
};

}  // namespace shardprof
