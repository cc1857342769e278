// Residual connections, `x + f(x)`: the units of a transformer, whatever its modules are called.
#pragma once

#include <vector>

#include "worker/split/cuts/outline.hpp"

namespace shardprof {

/// Each spans from where `x` exists to the sum. They are in the order of their sums.
using Residuals = std::vector<Span>;

/// Those whose `f` does work.
Residuals find_residuals(const Outline& outline);

/// Where the layer for `part` starts, at `floor` or later: a norm that precedes it within a
/// residual connection belongs to it.
std::size_t start_with_residual(const Outline& outline, const Residuals& residuals, Span part,
                                std::size_t floor);

/// Where that layer ends, at `ceiling` or earlier: so does the sum that follows it.
std::size_t end_with_residual(const Outline& outline, const Residuals& residuals, Span part,
                              std::size_t ceiling);

}  // namespace shardprof
