#pragma once

#include "orchestrator/results/results.hpp"

namespace shardprof {

/// What a sweep has found since it last told.
struct News {
  struct Measured {
    LayerRange range;
    bool as_layer = false;  // in `profile_data`, else in `ranges`
    Row row;
  };
  struct Failed {
    LayerRange range;
    std::string cause;
  };

  std::vector<Measured> rows;
  std::vector<Failed> failures;
};

}  // namespace shardprof
