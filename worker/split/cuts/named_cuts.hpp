// The cuts of `--at`.
#pragma once

#include <string>
#include <vector>

#include "worker/split/cuts/outline.hpp"

namespace shardprof {

/// Cuts before every call of each named module. Names with no step between them give one cut.
/// Throws if a name is wrong or its cut is impossible.
Starts cut_at_names(const Outline& outline, const std::vector<std::string>& names);

/// Why no cut can be made before the module; empty if one can.
std::string obstacle_before(const Outline& outline, const std::string& module);

}  // namespace shardprof
