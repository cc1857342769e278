// Weights that are different views of the same memory, such as a matrix and its transpose.
#pragma once

#include "worker/split/inliner.hpp"

namespace shardprof {

/// Makes the graph read one tensor for each set of weights that overlap, and rebuild the others
/// from it. Layers that use any of them then hold the same attribute, which a shard loads once.
void rebuild_tied_views(jit::Module module, const Mutations& mutated, Inlined& inlined);

}  // namespace shardprof
