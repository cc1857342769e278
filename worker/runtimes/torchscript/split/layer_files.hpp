// Writes the layers of a flat model, one TorchScript file each, and checks them against it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/manifest.hpp"
#include "worker/runtimes/cuts/cuts.hpp"
#include "worker/runtimes/torchscript/script/arguments.hpp"
#include "worker/runtimes/torchscript/script/flat_model.hpp"
#include "worker/runtimes/torchscript/script/script_weights.hpp"

namespace shardprof {

/// By the path of each weight that the user's checkpoint has quantised, the bytes that it has
/// there.
using QuantisedBytes = std::map<std::string, std::uint64_t>;

/// Returns all that is known of them without running them. `libraries` is the model's record.
std::vector<LayerInfo> write_layers(const FlatModel& model, const std::vector<PlannedLayer>& plan,
                                    const std::string& libraries, const QuantisedBytes& quantised,
                                    const std::filesystem::path& folder);

// Runs saved layers in a chain, the way a sweep will, and compares them with the whole model.

/// Fills in each layer's `inputs` and `outputs` from what it sees at one or two batch sizes. Throws
/// unless the chain gives the model's output at each. Holds the model or one layer at a time.
void check_layers(const std::string& model_path, const std::string& folder, Weights weights,
                  const ModelInputs& inputs, const std::vector<std::int64_t>& batch_sizes,
                  Manifest& manifest);

}  // namespace shardprof
