// The operators of all the layers together.
#pragma once

#include "orchestrator/results/results.hpp"

namespace shardprof {

struct PlacedOperator {
  Operator op;
  /// The one in which it takes longest, whose module and shapes `op` has.
  int slowest_layer = 0;
};

struct ModelOperators {
  int layers = 0;           // that have operators
  bool is_partial = false;  // some list only their top ones
  std::map<std::string, double> seconds_by_kind;
  std::vector<PlacedOperator> ranked;  // as far as the rows list them
};

constexpr const char* partial_operators_note =
    "An operator counts only in the layers where it is among the top ones; the classes count all.";

ModelOperators sum_operators(const Results& results);

}  // namespace shardprof
