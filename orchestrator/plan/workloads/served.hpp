// A plan for generation as a server runs it: its cache, its batches, and what is said of its load.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"

namespace shardprof {

/// The servers' usual limit on the tokens of a batch.
constexpr int usual_batch_tokens = 2048;

int largest_measured_batch(const Results& profile);
/// It is the least over the profiles.
int largest_measured_batch(const Scenario& scenario);

/// Reads the traffic's requests, and has `asked` describe them. It returns null if there is no
/// file.
std::shared_ptr<const RequestList> take_requests(const Traffic& traffic, const Generation& profiled,
                                                 GenerationRequest& asked);

/// Reads the traffic's calibration, and throws unless that is of the scenario's model and server.
std::optional<Calibration> take_calibration(const Traffic& traffic, const Scenario& scenario);

/// Returns those stages as the scenario's consumer runs them, or else as vLLM would. `cost` has
/// their memory, and `longest` counts the tokens of the longest request. The times are left empty.
Server server_for(const Scenario& scenario, const Stages& stages, const PipelineCost& cost,
                  const Generation& generation, int longest, int sequences, int batch_tokens);
BatchTimes batch_times(const Scenario& scenario, const Stages& stages, int sequences, int context);

/// Returns plans for the simulator to rank, with `found` first if the server allows it. They have
/// its hosts, and share out either the work of a token or that of a whole request. `step` has the
/// memory that they need.
std::vector<Stages> server_candidates(const Scenario& scenario, const Problem& step,
                                      const Stages& found, const Generation& generation, int batch);

SummaryLine replicas_line(const Scenario& scenario, const Stages& stages);

/// With a rate, a plan that keeps it up is better the sooner it answers.
Merit merit_of(Load load, std::optional<double> rate);
/// Throws if that rate, or with none every rate, cannot be kept up within the limits.
void check_rate(const Load& load, std::optional<double> rate);
SummaryLines describe_load(const Load& load, std::optional<double> rate);

}  // namespace shardprof
