// Has Python compile layers with AOTInductor, for a device of this machine.
#pragma once

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/process/worker.hpp"

namespace shardprof {

/// Compiles those of the layers here that neither their files nor the cache have code for. It does
/// nothing for the layers of another runtime.
void compile_layers(const LayerFolder& model, const std::string& device, Spawner& spawner);

/// The same for layers that have no code yet. Each file gets a copy, so that a machine like this
/// one needs no compiler.
void compile_into_files(const LayerFolder& model, const std::string& device, Spawner& spawner);

/// Compiles files that hold their weights into one package, and returns what it is for. `name` is
/// the stage's.
std::string compile_together(const std::vector<msg::LayerFile>& files, const std::string& device,
                             const fs::path& output, const std::string& name, Spawner& spawner);

}  // namespace shardprof
