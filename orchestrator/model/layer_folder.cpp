#include "orchestrator/model/layer_folder.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <functional>
#include <set>

#include "common/error.hpp"
#include "common/limits.hpp"
#include "common/runtimes.hpp"
#include "orchestrator/base/stored.hpp"
#include "orchestrator/base/yaml.hpp"

namespace shardprof {
namespace {

using yaml::Node;

constexpr int format_version = 1;

/// Sorts as the name would if its numbers were compared by value.
std::string natural_key(const std::string& name) {
  constexpr std::string_view digits = "0123456789";
  const std::string stem = fs::path(name).stem().string();
  std::string key;
  for (std::size_t at = 0; at < stem.size();) {
    const std::size_t end = std::min(stem.find_first_not_of(digits, at), stem.size());
    if (end == at) {
      key += stem[at++];
      continue;
    }
    const std::size_t first = std::min(stem.find_first_not_of('0', at), end);
    key += fmt::format("{:03}{}", end - first, stem.substr(first, end - first));
    at = end;
  }
  return key;
}

void check_listed(const LayerFolder& folder, const std::vector<std::string>& names) {
  const auto mismatch = [&](const std::string& what) {
    return Error(fmt::format("{} {}; split the model again, or correct or remove the manifest",
                             (folder.path / manifest_name).string(), what));
  };
  std::set<std::string> unlisted(names.begin(), names.end());
  for (const LayerInfo& layer : folder.manifest.layers) {
    if (unlisted.erase(layer.file) == 0) {
      throw mismatch("lists " + layer.file + ", which is not in the folder or is listed twice");
    }
  }
  if (!unlisted.empty()) throw mismatch("does not list " + *unlisted.begin());
}

}  // namespace

Manifest parse_manifest(const std::string& text) {
  const Node root = read_document(text, format_version);
  int number = 0;
  for (const Node& layer : root.at("layers").as_list()) {
    ++number;
    if (const Node* declared = layer.find("layer"); declared && declared->as_int(1) != number) {
      declared->reject(std::to_string(number) + ", as layers are listed once each and in order");
    }
  }
  return from_yaml<Manifest>(root);
}

Manifest read_manifest(const fs::path& path) {
  return yaml::in_file(path.string(), [&] { return parse_manifest(read_file(path)); });
}

std::string manifest_text(const Manifest& manifest) {
  Node root;
  root.set("format_version", yaml::integer(format_version));
  root.update(to_yaml(manifest));
  int number = 0;
  root.set("layers", yaml::list_of(manifest.layers, [&](const LayerInfo& layer) {
             Node node;
             node.set("layer", yaml::integer(++number));
             node.update(to_yaml(layer));
             return node;
           }));
  return write_document(root);
}

std::vector<msg::LayerFile> LayerFolder::files(const LayerRange& range) const {
  std::vector<msg::LayerFile> all;
  for (int number = range.first; number <= range.last; ++number) {
    all.push_back({number, file(number), layer(number).shared_weights});
  }
  return all;
}

std::vector<std::string> layer_file_names(const fs::path& folder) {
  std::error_code error;
  std::vector<std::pair<std::string, std::string>> keyed;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    // Hidden files are others' business, such as the "._layer.pt" that macOS leaves in copies.
    const bool is_layer = std::ranges::any_of(
        layer_extensions, [&](std::string_view end) { return name.ends_with(end); });
    if (is_layer && !name.starts_with('.')) keyed.emplace_back(natural_key(name), name);
  }
  if (error) throw Error("cannot read the folder " + folder.string() + ": " + error.message());
  std::ranges::sort(keyed);
  std::vector<std::string> names;
  names.reserve(keyed.size());
  for (auto& [key, name] : keyed) names.push_back(std::move(name));
  return names;
}

std::vector<std::string> model_file_names(const fs::path& folder) {
  std::vector<std::string> names = layer_file_names(folder);
  if (fs::exists(folder / manifest_name)) names.emplace_back(manifest_name);
  return names;
}

LayerFolder open_layer_folder(const fs::path& path) {
  const std::vector<std::string> names = layer_file_names(path);
  if (names.empty() && fs::exists(path / "config.json")) {
    throw Error(path.string() + " is a Hugging Face model, not TorchScript; give it with -m");
  }
  if (names.empty()) {
    throw Error(path.string() + " has no *.pt files; give a folder with one TorchScript file per " +
                "layer, or a whole model's file");
  }
  if (std::ssize(names) > limits::layers) {
    throw Error(
        fmt::format("{} has more than the limit of {} layers", path.string(), limits::layers));
  }
  LayerFolder folder{path};
  if (fs::exists(path / manifest_name)) {
    folder.manifest = read_manifest(path / manifest_name);
    check_listed(folder, names);
  } else {
    for (const std::string& name : names) folder.manifest.layers.push_back({.file = name});
  }
  for (LayerInfo& layer : folder.manifest.layers) {
    std::error_code error;
    const std::uint64_t size = fs::file_size(path / layer.file, error);
    if (error) throw Error("cannot read " + (path / layer.file).string() + ": " + error.message());
    if (layer.name.empty()) layer.name = fs::path(layer.file).stem().string();
    if (layer.weights_bytes == 0) layer.weights_bytes = size;
  }
  return folder;
}

}  // namespace shardprof
