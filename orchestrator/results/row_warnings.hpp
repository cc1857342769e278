// The warnings that follow from rows themselves, and so hold for exactly as long as those do.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "orchestrator/results/results.hpp"

namespace shardprof {

/// An error that could move a cut.
constexpr double worrying_share = 0.05;

/// Of noise and leaks in the rows of those ranges, and of drift. The advice depends on whether the
/// number of passes was given with -i.
std::vector<std::string> find_row_warnings(const Results& results,
                                           const std::set<LayerRange>& ranges,
                                           bool has_fixed_count);

/// Those of all the finished rows, after the warnings that the file has.
std::vector<std::string> all_warnings(const Results& results);

}  // namespace shardprof
