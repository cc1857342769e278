// The trial: after a sweep, the layers run as a pipeline would run them, to correct its rows.
//
// Each figure is a ratio of two ways to run that take turns, so the machine's drift cancels. One
// ratio sets the whole model against single layers, and the others set stages that work at once
// against the same stages alone.
#pragma once

#include "orchestrator/profile/host.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/store.hpp"

namespace shardprof {

/// By layer.
using LayerTimes = std::vector<double>;

/// For each layer, from the rounds of two ways to run: the factor that the second puts on the
/// first. As much of it as noise could explain is left out.
std::vector<Factor> factors_between(const std::vector<std::pair<LayerTimes, LayerTimes>>& rounds);

/// The factor for working at once, from its estimate `in_turns` and a later run at once. A change
/// between the two is taken to be in the machine's speed, unless the parts' time alone would then
/// be far from both times at which it was seen. Then it was in what the cores share.
Estimate sharing_after(const Estimate& in_turns, double at_once_s, std::array<double, 2> alone_s);

/// How much slower equal stages usually are for waiting on whichever of them is slowest just then.
/// In each round the `parts` were at work at once. A stage can make up for a delay within `slack`
/// rounds, of which there must be as many.
double waiting_factor(const std::vector<LayerTimes>& rounds, const std::vector<LayerRange>& parts,
                      std::size_t slack);

/// So many ranges, which take about equally long. There must be as many layers.
std::vector<LayerRange> equal_parts(const LayerTimes& times, int count);

/// Whether the file has every layer, and lacks something that a trial would add.
bool lacks_trial(const Results& results);

/// For a store of which that is true. If a worker fails, it warns and leaves the rows as they are.
void run_trial(const ProfileSetup& setup, ProfileHost& host, ResultsStore& store, Console& console);

}  // namespace shardprof
