// Runs saved layers in a chain, the way a sweep will, and compares them with the whole model.
#pragma once

#include <string>
#include <vector>

#include "common/manifest.hpp"
#include "worker/model_inputs.hpp"

namespace shardprof {

/// Fills in each layer's `inputs` and `outputs` from what it sees at one or two batch sizes. Throws
/// unless the chain gives the model's output at each. Holds the model or one layer at a time.
void check_layers(const std::string& model_path, const std::string& folder,
                  const ModelInputs& inputs, const std::vector<std::int64_t>& batch_sizes,
                  Manifest& manifest);

}  // namespace shardprof
