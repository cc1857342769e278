#include "orchestrator/model/splitter.hpp"

#include <set>

#include "orchestrator/io/output_file.hpp"
#include "orchestrator/io/staging_folder.hpp"
#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/model/manifest_file.hpp"

namespace shardprof {
namespace {

/// The folder's *.pt files, all of which must be layers that its manifest lists.
std::vector<std::string> replaceable_layers(const fs::path& folder, const fs::path& model) {
  std::set<std::string> listed;
  if (fs::exists(folder / manifest_name)) {
    for (const LayerInfo& layer : read_manifest(folder / manifest_name).layers) {
      listed.insert(layer.file);
    }
  }
  std::vector<std::string> names = layer_file_names(folder);
  for (const std::string& name : names) {
    std::error_code absent;
    if (!listed.contains(name) || fs::equivalent(folder / name, model, absent)) {
      throw Error(folder.string() + " holds " + name +
                  ", which would be taken for a layer; name a new or empty folder with -o");
    }
  }
  return names;
}

Manifest replace_layers(const fs::path& folder, const fs::path& model, const SplitOptions& options,
                        Spawner& spawner) {
  const OutputFile manifest_file(folder / manifest_name);
  const UniqueFd lock = lock_folder(folder);
  const std::vector<std::string> old_layers = replaceable_layers(folder, model);
  const StagingFolder staging(folder / ".partial");

  const msg::Split request{.model = model.string(),
                           .folder = staging.path().string(),
                           .inputs = options.inputs,
                           .at = options.at,
                           .granularity = options.granularity,
                           .inputs_file = options.inputs_file};
  Manifest manifest = spawner.start()->ask(request).manifest;
  if (manifest.model_name.empty()) manifest.model_name = model.filename().string();

  // In this order, a folder that a kill leaves half done fails the check against its manifest.
  for (const std::string& name : old_layers) fs::remove(folder / name);
  manifest_file.replace(manifest_text(manifest));
  for (const LayerInfo& layer : manifest.layers) {
    fs::rename(staging.path() / layer.file, folder / layer.file);
  }
  return manifest;
}

}  // namespace

Manifest split_into(const fs::path& folder, const fs::path& model, const SplitOptions& options,
                    Spawner& spawner) {
  const bool existed = fs::exists(folder);
  try {
    return replace_layers(folder, model, options, spawner);
  } catch (...) {
    std::error_code not_empty;
    if (!existed) fs::remove(folder, not_empty);
    throw;
  }
}

}  // namespace shardprof
