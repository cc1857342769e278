// The steps of `verify` that are the same on one machine and on a fleet.
#pragma once

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/report/verify_view.hpp"
#include "orchestrator/verify/pipeline.hpp"

namespace shardprof {

/// The stages, what they should do, and how many microbatches to time.
Verdict predict(const VerifyCommand& command, const Scenario& scenario, Transfers transfers,
                Console& console);

/// The kind of device and the threads with which each stage was profiled.
std::vector<Place> wanted_places(const VerifyCommand& command, const Scenario& scenario,
                                 const Stages& stages, Console& console);
/// `where` is "here", or "on" a host.
void warn_of_other_cpu(const Results& profile, const std::string& cpu, const std::string& where,
                       Console& console);

/// Empty if there is none.
std::string memory_shortage(double needed_bytes, std::uint64_t available_bytes,
                            const std::string& machine);
/// Throws unless it is empty or the command accepts it.
void heed_shortage(const VerifyCommand& command, const std::string& shortage, Console& console);

std::vector<PlacedStage> placed_stages(const Verdict& verdict);

/// Prints the figures and returns the exit status. Throws if the outputs do not match.
int report(const VerifyCommand& command, const Scenario& scenario, Verdict verdict,
           const PipelineRun& run);

}  // namespace shardprof
