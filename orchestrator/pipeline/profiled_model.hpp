// Finds the model that results were measured on, and makes sure that it has not changed since.
#pragma once

#include "orchestrator/profile/setup.hpp"

namespace shardprof {

/// Where the user says that things are now. What is left empty is where the results say.
struct ModelPlace {
  std::optional<fs::path> model;  // its layers, its file, or anything that can be exported
  std::string inputs_file;
  std::string flag = "-M";  // that names the model to this command; empty if none does
  bool needs_inputs = true;
};

/// The layers and inputs that were profiled. Layers that have left the cache are exported again.
/// Throws if the model is gone or has changed.
ProfileSetup find_profiled_model(const ModelPlace& place, const Results& profile, Spawner& spawner,
                                 Console& console);

/// Whether the layers, or the model that they were made from, are where the results say.
bool can_find_model(const Results& profile);

/// How to build the model that the layers were made from. Empty if they were given as files.
std::optional<ModelSource> original_of(const ModelPlace& place, const Results& profile);

/// Its workers have the libraries that the profile was taken with.
Spawner spawner_for(const Results& profile, Console& console);

/// Throws if the layers only stand in for a quantised model. `use` is what wants the model itself.
void refuse_stand_in(const Results& profile, const std::string& use);

/// Puts those of the profiled layers into a new or empty folder, as files that PyTorch can load.
void write_profiled_layers(const ModelPlace& place, const Results& profile,
                           const LayerRange& layers, const fs::path& folder, Console& console);

}  // namespace shardprof
