// The shortest step where the stages go round the hosts several times.
//
// A host's time and memory then depend on all its stages, so no table of single stages bounds them.
// This tries every plan if there are few, and otherwise improves on stages of balanced times.
#pragma once

#include "orchestrator/plan/search/step_search.hpp"

namespace shardprof {

/// The hosts that it takes are at least two, and divide the step's microbatches.
Plan find_interleaved_step(const Problem& problem, const StepSearch& options = {});

}  // namespace shardprof
