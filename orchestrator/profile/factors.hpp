// From a trial's samples to the factors that it puts on the rows. This takes numbers, and reads no
// clock of its own.
//
// Each factor is a ratio of two ways to run that take turns, so the machine's drift cancels.
// docs/benchmarks.md has the error with and without each one. A correction is kept only if it
// lowers the error on some model by a percentage point.
#pragma once

#include <functional>
#include <span>

#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/trial.hpp"

namespace shardprof {

/// Returns the stages' time in turn over that of their layers, or 1 if the layers were not run.
Estimate stage_factor(const TrialSamples& samples);

/// Returns the stages' time at once over their time in turn, with their waiting for each other.
Estimate sharing_factor(const TrialSamples& samples);

/// Calls `add_round` with the number of each of `all` in turn, until their factors are known or
/// `most_s` have passed on the `clock`, which gives seconds.
void take_rounds(std::span<const TrialSamples> all,
                 const std::function<void(std::size_t)>& add_round, double most_s,
                 const std::function<double()>& clock);

}  // namespace shardprof
