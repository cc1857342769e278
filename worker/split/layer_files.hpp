// Writes the layers of a flat model, one TorchScript file each.
#pragma once

#include <filesystem>
#include <vector>

#include "common/manifest.hpp"
#include "worker/split/cuts/cuts.hpp"
#include "worker/split/flat_model.hpp"

namespace shardprof {

/// Returns all that is known of them without running them.
std::vector<LayerInfo> write_layers(const FlatModel& model, const std::vector<PlannedLayer>& plan,
                                    const std::filesystem::path& folder);

}  // namespace shardprof
