// What the rows of single layers say of several layers together.
#pragma once

#include <set>
#include <vector>

#include "orchestrator/results/results.hpp"

namespace shardprof {

struct LayerSum {
  int layers = 0;                  // that have a row
  double time_s = 0;               // without copies to and from the device
  double stage_s = 0;              // the same as one stage, where a device overlaps them
  std::uint64_t memory_bytes = 0;  // with shared weights once
};

LayerSum sum_layers(const Results& results, const LayerRange& range);
LayerSum sum_chosen_layers(const Results& results, const std::set<int>& layers);

/// How a reference layer's time differed between the groups of workers that it ran in.
struct Drift {
  int reference_layer = 0;
  int groups = 0;
  double least_s = 0;
  double most_s = 0;

  double share() const { return least_s > 0 ? most_s / least_s - 1 : 0; }
};

/// One for each layer that was the reference in two groups or more.
std::vector<Drift> find_drifts(const Results& results);

}  // namespace shardprof
