// From the model that a user names to its layer files.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "orchestrator/base/files.hpp"
#include "orchestrator/base/terminal.hpp"
#include "orchestrator/model/exporter.hpp"
#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/process/worker.hpp"

namespace shardprof {

struct SplitOptions {
  std::vector<TensorSpec> inputs;
  std::string inputs_file;
  std::vector<std::string> at;
  std::string granularity;
  bool trains = false;
};

/// Has a worker cut the model, and writes the manifest. The layers of an earlier split of that
/// folder are replaced once the new ones are whole; a folder with other *.pt files is refused.
/// `wait` is for another split into the same folder.
Manifest split_into(const fs::path& folder, const fs::path& model, const SplitOptions& options,
                    Spawner& spawner, const LockWait& wait = {});

/// A wait for another run, of which the user is told.
LockWait told_wait(const std::string& what, std::optional<double> timeout_s, Console& console);

constexpr const char* default_model = "google/vit-base-patch16-224";
constexpr int default_batch_size = 8;

/// A model as the user names it to `profile`.
struct ModelSource {
  std::optional<fs::path> file;  // a whole model or a folder of layers; without it, an export
  ExportOptions exported;
  SplitOptions split;
  bool is_gguf = false;        // the file is
  std::string device = "cpu";  // that new layers are compiled for
  bool is_trusted = false;     // The code that a folder's eager layers name may be run.
};

/// As `split_into`, for a model that the exporter cuts: a decoder, or any for AOTInductor. The
/// layers hold all their weights.
Manifest export_layers_into(const fs::path& folder, const ModelSource& source, Console& console);

/// Of a model for AOTInductor.
msg::ModuleTree list_exported_modules(const ExportOptions& options);

/// By its name, or else by how it starts.
bool looks_like_gguf(const fs::path& path);

/// A .pt2 file becomes the source of an export, as does any file for AOTInductor. True if it has.
bool export_if_program(ModelSource& source);

/// The model's layers, exported and split into the cache if need be.
LayerFolder prepare_layers(const ModelSource& source, Spawner& spawner, Console& console);

}  // namespace shardprof
