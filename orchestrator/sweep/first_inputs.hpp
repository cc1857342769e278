#pragma once

#include <vector>

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// Where a sweep's chain of tensors begins.
struct FirstInputs {
  int layer = 1;
  Inputs inputs;
};

/// For a sweep from `start`: the shapes typed, else what `earlier` results began with at or before
/// it, else the manifest's first layer. Types that none of these gives become `dtype`.
FirstInputs choose_first_inputs(const std::vector<TensorSpec>& typed, int start,
                                const LayerFolder& model, const Results* earlier,
                                const std::string& dtype);

}  // namespace shardprof
