#pragma once

#include <optional>

#include "orchestrator/model/exporter.hpp"
#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/model/splitter.hpp"
#include "orchestrator/terminal/console.hpp"

namespace shardprof {

/// A model as the user names it to `profile`.
struct ModelSource {
  std::optional<fs::path> file;  // a whole model or a folder of layers; without it, an export
  ExportOptions exported;
  SplitOptions split;
};

/// A .pt2 file is no TorchScript, so it becomes the source of an export. True if it was one.
bool export_if_program(ModelSource& source);

/// The model's layers, exported and split into the cache if need be.
LayerFolder prepare_layers(const ModelSource& source, Spawner& spawner, Console& console);

}  // namespace shardprof
