#pragma once

#include <torch/csrc/jit/ir/ir.h>

namespace shardprof {

/// Whether the value, a view of it or a container that holds it can reach a change in place.
///
/// LibTorch's alias analysis takes a tensor that enters any list to be changed by a write to any
/// other that does. That would make weights look like state, which no cut may separate.
bool reaches_a_write(const torch::jit::Value* value);

}  // namespace shardprof
