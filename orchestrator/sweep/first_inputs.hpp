#pragma once

#include <vector>

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// Where a sweep's chain of tensors begins. Its tensors may still lack their types.
struct FirstInputs {
  int layer = 1;
  Inputs inputs;
};

/// What the user gave for the model's own input, now or in the run that `earlier` comes from.
/// `given` is what this run was given for layer `start`.
Inputs model_inputs_given(const Inputs& given, int start, const Results* earlier);

/// For a sweep from `start`: what was given, else what `earlier` began with at or before it, else
/// the manifest's first layer.
FirstInputs choose_first_inputs(const Inputs& given, int start, const LayerFolder& model,
                                const Results* earlier);

}  // namespace shardprof
