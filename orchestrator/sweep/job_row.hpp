#pragma once

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/sweep/job.hpp"
#include "orchestrator/sweep/stopping.hpp"

namespace shardprof {

/// The row for what a job has measured so far.
Row row_of(const Job& job, const LayerFolder& model, int batch_size, const StoppingRule& rule,
           std::optional<std::uint64_t> idle_worker_bytes);

}  // namespace shardprof
