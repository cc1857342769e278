#pragma once

#include <string>
#include <vector>

#include "orchestrator/results/results.hpp"

namespace shardprof {

struct NamedResults {
  std::string name;
  Results results;
};

/// The rows of all the parts. Throws, naming two parts and their values, if they conflict. Of two
/// rows for one range it keeps the finished one, else the one with more samples, else the earlier;
/// `notes` is told of each measurement that is left out.
Results merge_results(const std::vector<NamedResults>& parts, std::vector<std::string>& notes);

}  // namespace shardprof
