// Says what keeps a plan for llama.cpp from being faster.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"

namespace shardprof {

/// `plan` is the pipeline's JSON. Where weights have spilled to the CPU, it plans again with more
/// memory.
std::string describe_limit(const Pipeline& pipeline, const Json& plan, Console& console);

}  // namespace shardprof
