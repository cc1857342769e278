#include "orchestrator/model/splitter.hpp"

#include <set>

#include "orchestrator/io/staging_folder.hpp"
#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/model/manifest_file.hpp"
#include "orchestrator/process/signals.hpp"
#include "orchestrator/system/installation.hpp"

namespace shardprof {
namespace {

msg::Split request_for(const SplitOptions& options) {
  return {.inputs = options.inputs, .at = options.at};
}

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

}  // namespace

void hash_split(const SplitOptions& options, Hasher& hasher) {
  const Bytes request = msg::encode(request_for(options));
  hasher.add(std::string(request.begin(), request.end()));
  hasher.add(file_stamp(worker_program()));
}

void split_into(const fs::path& folder, const fs::path& model, const SplitOptions& options,
                Spawner& spawner) {
  create_folder(folder);
  const OutputFile manifest_file(folder / manifest_name);
  const FolderLock lock(folder, throw_if_interrupted);
  const std::vector<std::string> old_layers = replaceable_layers(folder, model);
  const StagingFolder staging(folder / ".partial");

  msg::Split request = request_for(options);
  request.model = model.string();
  request.folder = staging.path().string();
  Manifest manifest = spawner.start()->ask(request).manifest;
  if (manifest.model_name.empty()) manifest.model_name = model.filename().string();

  // In this order, a folder that a kill leaves half done fails the check against its manifest.
  for (const std::string& name : old_layers) fs::remove(folder / name);
  manifest_file.replace(manifest_text(manifest), lock);
  for (const LayerInfo& layer : manifest.layers) {
    fs::rename(staging.path() / layer.file, folder / layer.file);
  }
}

}  // namespace shardprof
