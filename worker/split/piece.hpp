// Turns a slice of a flat model into a module that stands alone.
#pragma once

#include "worker/split/dataflow.hpp"

namespace shardprof {

/// It holds the attributes that the slice uses and no others, by their paths in the model.
jit::Module build_piece(const FlatModel& model, const Slice& slice);

}  // namespace shardprof
