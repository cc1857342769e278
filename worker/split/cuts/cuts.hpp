// Chooses where layers start, and what they are called. Nothing in this folder needs LibTorch.
#pragma once

#include <string>
#include <vector>

#include "common/manifest.hpp"
#include "worker/split/cuts/outline.hpp"

namespace shardprof {

enum class Granularity { none, block, sublayer };

/// All but `begin` are as in `LayerInfo`.
struct PlannedLayer {
  std::string name;
  std::string kind;
  std::vector<std::string> modules;
  std::size_t begin = 0;  // its first step
  Structure structure;
};

struct CutPlan {
  std::vector<PlannedLayer> layers;   // in order, from step 0
  std::vector<std::string> warnings;  // of cuts that the granularity calls for but cannot have
};

/// The cuts of the granularity, and those in `named`.
CutPlan choose_layers(const Outline& outline, Granularity granularity, const Starts& named);

}  // namespace shardprof
