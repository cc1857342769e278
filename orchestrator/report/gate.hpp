// `compare --fail-over`: which changes fail a check.
#pragma once

#include "orchestrator/report/comparison.hpp"

namespace shardprof {

struct Gate {
  double limit = 0;  // a share
  // A layer's time is not checked if it stays under both of these:
  double small_s = 0.0001;
  double small_share = 0.01;  // of the total
};

/// Throws if a layer or the total has grown by more than the limit, and beyond the noise. `before`
/// and `after` name the files.
void refuse_regressions(const Comparison& comparison, const Gate& gate, const std::string& before,
                        const std::string& after, Console& console);

}  // namespace shardprof
