// Cuts code that has no modules, such as a frozen model, where little data crosses.
#pragma once

#include <vector>

#include "worker/split/cuts/residuals.hpp"

namespace shardprof {

/// Divides the span into parts, in order. None starts within a barrier, and each does some work if
/// the span does any. A transformer's attention stays with its MLP.
std::vector<Span> divide_where_narrow(const Outline& outline, const Residuals& residuals,
                                      Span span);

}  // namespace shardprof
