// Passes that are watched too closely to be timed: for their operators, or their tensors.
#pragma once

#include "worker/runtimes/runtime.hpp"

namespace shardprof {

msg::Inspected inspect(const Runtime& runtime, const msg::Inspect& request, Segment inputs);

}  // namespace shardprof
