// Turns a request into the pipeline of the workload that its results are of.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"

namespace shardprof {

/// A user's own partition takes the hosts in the order in which they are listed. `flag` gave it.
Stages stages_of_partition(const Problem& problem, const std::vector<LayerRange>& partition,
                           const std::string& flag);

/// Gives those stages to a pipeline that has just been opened.
void adopt_partition(Pipeline& pipeline, const std::vector<LayerRange>& partition);

/// Given results at several batch sizes and a limit or a global batch to choose by, it plans for
/// each and returns the best. Otherwise the pipeline has no stages yet.
std::unique_ptr<Pipeline> open_pipeline(const PlanRequest& request, Console& console);

/// Searches unless the pipeline has its stages, and prints the warnings and the notes on them.
void complete_plan(Pipeline& pipeline, Console& console);

/// Does the same for stages that it has adopted, and warns if they do not fit.
void complete_given_plan(Pipeline& pipeline, Console& console);

/// Opens it and completes it. It throws, naming the obstacle, if there is no plan.
std::unique_ptr<Pipeline> choose_plan(const PlanRequest& request, Console& console);

/// Notes it if more of the stages work at once on one machine than the profile has tried.
void note_unmeasured_sharing(const Problem& problem, const Stages& stages, Console& console);

}  // namespace shardprof
