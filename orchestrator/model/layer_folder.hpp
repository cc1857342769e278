// A folder of layer files, and its manifest.
#pragma once

#include <memory>

#include "common/manifest.hpp"
#include "common/messages.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

constexpr const char* manifest_name = "manifest.yml";
/// Beside a decoder's layers, if it came with one.
constexpr const char* tokenizer_name = "shardprof_tokenizer.json";

/// Throws `BadValue`.
Manifest parse_manifest(const std::string& text);
Manifest read_manifest(const fs::path& path);
std::string manifest_text(const Manifest& manifest);

/// A model as one file per layer. Layers are counted from 1.
struct LayerFolder {
  fs::path path;
  /// Without a manifest.yml, each layer has its file's name, and its file's size as its weights.
  Manifest manifest;
  std::shared_ptr<UniqueFd> lock;  // see cache.hpp
  bool is_trusted = false;         // The user allows any code that eager layers name to be run.

  int size() const { return static_cast<int>(manifest.layers.size()); }
  const LayerInfo& layer(int number) const { return manifest.layers.at(number - 1); }
  fs::path file(int number) const { return path / layer(number).file; }
  fs::path checkpoint() const { return path / checkpoint_link_name; }
  /// Those that several of the layers hold count once.
  std::uint64_t weights_bytes(const LayerRange& range) const;
  /// Empty where the layers' files hold just the weights that the model has there.
  std::optional<ModelWeights> model_weights(const LayerRange& range) const;
  /// It is empty unless workers need Python for these layers.
  std::optional<PythonModel> python() const;
  /// For a worker to load.
  std::vector<msg::LayerFile> files(const LayerRange& range) const;
};

/// Throws if the folder has no layers, or other ones than its manifest lists.
LayerFolder open_layer_folder(const fs::path& path);

/// Whether a layer folder would take a file of that name for a layer or for its manifest.
bool is_model_file_name(const std::string& name);
/// The names of a folder's files of that kind in natural order, so 2 before 10.
std::vector<std::string> layer_file_names(const fs::path& folder, const char* extension);
/// Whether transformers, PEFT or diffusers has saved a model there.
bool is_library_folder(const fs::path& folder);

/// Its TorchScript files, or if it has none its compiled ones, or else its eager ones.
std::vector<std::string> layer_file_names(const fs::path& folder);

/// Returns all that the manifest says of the layer's work.
std::string described_work(const LayerInfo& layer);

}  // namespace shardprof
