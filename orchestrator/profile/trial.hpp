// The trial: after a sweep, the layers run as a pipeline would run them, to correct its rows.
//
// One comparison sets the whole model against single layers, and the others set stages that work at
// once against the same stages alone.
#pragma once

#include "orchestrator/profile/factors.hpp"
#include "orchestrator/profile/host.hpp"
#include "orchestrator/results/store.hpp"

namespace shardprof {

/// So many ranges, which take about equally long. There must be as many layers.
std::vector<LayerRange> equal_parts(const LayerTimes& times, int count);

/// Whether the file has every layer, and lacks something that a trial would add.
bool lacks_trial(const Results& results);

/// For a store of which that is true. If a worker fails, it warns and leaves the rows as they are.
void run_trial(const ProfileSetup& setup, ProfileHost& host, ResultsStore& store, Console& console);

}  // namespace shardprof
