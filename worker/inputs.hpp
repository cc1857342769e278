#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "common/tensors.hpp"

namespace shardprof {

/// One tensor per spec, the same on every call. Floats are normal, bools even odds, and integers
/// uniform below their limit; without a limit they are ones, which suit both an index and a mask.
std::vector<c10::IValue> make_inputs(const std::vector<TensorSpec>& specs, std::int64_t batch_size);

}  // namespace shardprof
