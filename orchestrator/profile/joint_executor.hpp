// Gives the sweep a runtime whose one pass times many layers, as llama.cpp's does.
//
// The sweep still has a worker for each job. Those of a group share one process, and each takes its
// share of a pass that the first to ask has started.
#pragma once

#include "orchestrator/process/worker.hpp"
#include "orchestrator/profile/sweep.hpp"
#include "orchestrator/profile/timeline.hpp"

namespace shardprof {

/// Such layers take their inputs from each other, so each gets an empty one from the sweep.
std::map<int, SharedBundle> no_inputs(const LayerFolder& model);

/// Returns a request for a model with at least so many bytes in blocks, as far as they fit.
msg::LoadTogether load_of_a_few_blocks(const LayerFolder& model, std::uint64_t least_bytes,
                                       const Budget& budget, const std::string& device,
                                       const std::vector<Workload>& workloads);

/// It loads the file as it is if that fits, and else copies of the model with a few of its blocks.
std::unique_ptr<Executor> joint_executor(Spawner& spawner, const LayerFolder& model,
                                         const std::string& device, const std::vector<Job>& jobs,
                                         const SweepSettings& settings, SweepLog& log);

}  // namespace shardprof
