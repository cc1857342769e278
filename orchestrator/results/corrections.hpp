// What a profile knows of its layers' times beyond their medians: how they change in a stage, and
// how they vary with the machine. docs/accuracy.md has the method.
#pragma once

#include "orchestrator/results/curves.hpp"

namespace shardprof {

/// Each row's times become those within a stage, by the trial's factors and by refined ranges.
Results as_in_stages(Results results);

/// The factor on a layer's time, by how many stages work at once. Empty if that was not measured.
Line sharing_at(const std::vector<Factor>& factors, const Workload& workload);

/// The standard errors of the factors that apply: with one stage, and with more.
std::array<double, 2> errors_at(const std::vector<Factor>& factors, const Workload& workload);

/// The samples in a few periods of rounds: each one's median over that of all. Empty with too few.
std::vector<double> variation_of(const Samples& samples);
/// From the trial's samples if the row has any, and else from its own.
std::vector<double> variation_of(const Row& row);
/// Those of the whole prompt.
std::vector<double> prefill_variation_of(const Row& row, const Results& results);

/// For each of a few periods of rounds: the mean of a pass through all the layers, over the sum of
/// their medians. It is usually above 1, since a pass meets the outliers of all of them.
std::vector<double> pass_variation_of(const Results& results, const Workload& workload);

}  // namespace shardprof
