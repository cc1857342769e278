#pragma once

#include <ATen/core/ivalue.h>

#include "common/tensors.hpp"

namespace shardprof {

/// Two for each multiply-add of a matrix product, a convolution or a fused attention; 0 for other
/// operators, and for those that only call one of these. `shapes` and `values` have one entry per
/// argument. The profiler's own count misses attention, and the convolution that tracing records.
std::uint64_t count_flops(const std::string& name, c10::ArrayRef<Shape> shapes,
                          c10::ArrayRef<c10::IValue> values);

}  // namespace shardprof
