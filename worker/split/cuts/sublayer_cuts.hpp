// The cuts that `--granularity sublayer` adds.
#pragma once

#include <vector>

#include "worker/split/cuts/residuals.hpp"

namespace shardprof {

/// Positions strictly within the layer: between its residual connections if it has several, as a
/// transformer's block does, and otherwise between the parts that do its work.
std::vector<std::size_t> cuts_within(const Outline& outline, const Residuals& residuals,
                                     Span layer);

}  // namespace shardprof
