// Describes a flat model in the terms that choosing cuts needs.
#pragma once

#include "worker/runtimes/cuts/batch_sizes.hpp"
#include "worker/runtimes/torchscript/split/dataflow.hpp"

namespace shardprof {

/// The sizes of flows come from `trace`; if that is null, they are estimated from the weights.
Outline outline_of(const FlatModel& model, const Dataflow& dataflow, const Trace* trace);

}  // namespace shardprof
