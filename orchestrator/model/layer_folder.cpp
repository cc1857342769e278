#include "orchestrator/model/layer_folder.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <functional>
#include <set>

#include "common/error.hpp"
#include "common/limits.hpp"
#include "common/runtimes.hpp"
#include "common/text.hpp"
#include "orchestrator/base/stored.hpp"
#include "orchestrator/base/yaml.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

using yaml::Node;

/// Format 2 adds decoders, references and compiled layers. Other manifests are still written in
/// format 1.
constexpr int format_version = 2;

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

bool is_layer_name(const std::string& name, const char* extension) {
  // Hidden files are others' business, such as the "._layer.pt" that macOS leaves in copies.
  return !name.starts_with('.') && name.ends_with(extension);
}

/// Without it, every batch size would run the same work and be recorded as another.
void check_batch(const Manifest& manifest, const Node& first_layer) {
  const std::vector<TensorSpec>& inputs = manifest.layers.front().inputs;
  const auto has_fixed_batch = [&](const TensorSpec& spec) {
    return std::ranges::count(spec.dims, manifest.fixed_batch_size, &Dim::size) > 0;
  };
  if (inputs.empty() || any_has_batch(inputs)) return;
  if (manifest.fixed_batch_size > 0 && std::ranges::any_of(inputs, has_fixed_batch)) return;
  throw yaml::BadValue(
      first_layer.at("inputs").items.at(0).at("shape").line,
      "the shape " + to_string(inputs[0].dims) +
          " has no batch dimension; write every dimension, as in [batch, 3, 224, 224]");
}

/// A wrong shape would change what a row records for one sample.
void check_cut(const LayerInfo& before, const LayerInfo& after, const Node& before_node,
               const Node& after_node) {
  if (before.outputs.size() != after.inputs.size()) return;
  for (std::size_t i = 0; i < after.inputs.size(); ++i) {
    if (before.outputs[i].dims == after.inputs[i].dims) continue;
    throw yaml::BadValue(
        after_node.at("inputs").items.at(i).at("shape").line,
        fmt::format("the shape {} is not the {} that the layer before gives on line {}",
                    to_string(after.inputs[i].dims), to_string(before.outputs[i].dims),
                    before_node.at("outputs").items.at(i).at("shape").line));
  }
}

/// A cache of another shape would be counted wrongly, or fail far from its cause.
void check_cache(const Manifest& manifest, const LayerInfo& layer, const Node& root,
                 const Node& node) {
  if (!manifest.decoder && !layer.cache) return;
  root.at("generation");
  const std::vector<Node>& tensors = node.at("cache").at("tensors").as_list();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::vector<Dim>& dims = layer.cache.value().tensors[i].dims;
    const auto is_fixed = [](const Dim& dim) { return !dim.axis; };
    tensors[i].at("dtype");
    if (std::ranges::count_if(dims, is_fixed) + 2 != std::ssize(dims) || dims[0] != Dim::batch() ||
        std::ranges::count(dims, Dim{1, Workload::Axis::context}) != 1) {
      tensors[i].at("shape").reject("a shape such as [batch, 8, context, 64]");
    }
  }
  for (const char* side : {"inputs", "outputs"}) {
    if (node.at(side).as_list().size() != 1 && !manifest.is_eager())
      node.at(side).reject("one tensor, in a decoder");
    for (const Node& tensor : node.at(side).items) tensor.at("dtype");
  }
  if (&layer == &manifest.layers.front()) node.at("inputs").items[0].at("limit").as_int(1);
}

}  // namespace

Manifest parse_manifest(const std::string& text) {
  Node root = read_document(text, format_version);
  drop_templates(root, keys_of<Manifest>());
  auto manifest = from_yaml<Manifest>(root);
  const std::vector<Node>& layers = root.at("layers").as_list();
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const Node* declared = layers[i].find_filled("layer");
    if (declared != nullptr && std::cmp_not_equal(declared->as_int(1), i + 1)) {
      declared->reject(std::to_string(i + 1) + ", as layers are listed once each and in order");
    }
    check_cache(manifest, manifest.layers[i], root, layers[i]);
    if (i == 0) check_batch(manifest, layers[0]);
    if (i > 0) check_cut(manifest.layers[i - 1], manifest.layers[i], layers[i - 1], layers[i]);
  }
  return manifest;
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
    all.push_back({number, file(number), layer(number).shared_weights, layer(number).cache});
  }
  return all;
}

std::optional<PythonModel> LayerFolder::python() const {
  if (!manifest.is_eager()) return std::nullopt;
  // A host of a fleet has only some of the layers.
  int layer = 1;
  while (layer < size() && !fs::exists(file(layer))) ++layer;
  return PythonModel{file(layer), is_trusted};
}

std::uint64_t LayerFolder::weights_bytes(const LayerRange& range) const {
  DistinctWeights weights;
  for (int number = range.first; number <= range.last; ++number) {
    weights.add(layer(number).weights_bytes, layer(number).shared_weights);
  }
  return weights.bytes();
}

std::optional<ModelWeights> LayerFolder::model_weights(const LayerRange& range) const {
  ModelWeights all;
  DistinctWeights weights;
  bool differs = false;
  for (int number = range.first; number <= range.last; ++number) {
    const LayerInfo& info = layer(number);
    const ModelWeights own = info.model_weights.value_or(ModelWeights{info.weights_bytes});
    SharedWeights shared = own.shared;
    shared.insert(info.shared_weights.begin(), info.shared_weights.end());
    weights.add(own.bytes, shared);
    all.unused_bytes += own.unused_bytes;
    all.shared.insert(own.shared.begin(), own.shared.end());
    differs = differs || info.model_weights;
  }
  all.bytes = weights.bytes();
  return differs ? std::optional(all) : std::nullopt;
}

bool is_library_folder(const fs::path& folder) {
  return fs::exists(folder / "config.json") || fs::exists(folder / "adapter_config.json") ||
         fs::exists(folder / "model_index.json");
}

bool is_model_file_name(const std::string& name) {
  return name == manifest_name || is_layer_name(name, torchscript_extension) ||
         is_layer_name(name, aoti_extension) || is_layer_name(name, eager_extension);
}

std::vector<std::string> layer_file_names(const fs::path& folder, const char* extension) {
  std::error_code error;
  std::vector<std::pair<std::string, std::string>> keyed;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    if (is_layer_name(name, extension)) keyed.emplace_back(natural_key(name), name);
  }
  if (error) throw Error("cannot read the folder " + folder.string() + ": " + error.message());
  std::ranges::sort(keyed);
  std::vector<std::string> names;
  names.reserve(keyed.size());
  for (auto& [key, name] : keyed) names.push_back(std::move(name));
  return names;
}

std::vector<std::string> layer_file_names(const fs::path& folder) {
  std::vector<std::string> names;
  for (const char* extension : {torchscript_extension, aoti_extension, eager_extension}) {
    if (names.empty()) names = layer_file_names(folder, extension);
  }
  return names;
}

LayerFolder open_layer_folder(const fs::path& path) {
  const std::vector<std::string> names = layer_file_names(path);
  if (names.empty() && is_library_folder(path)) {
    throw Error(path.string() + " is a Hugging Face model, not TorchScript; give it with -m");
  }
  if (names.empty()) {
    throw Error(path.string() +
                " has no *.pt files, nor *.pt2; give a folder with one TorchScript " +
                "file or compiled package per layer, or a whole model's file");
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
    if (layer.name.empty()) layer.name = valid_utf8(fs::path(layer.file).stem());
    if (layer.weights_bytes == 0) layer.weights_bytes = size;
  }
  return folder;
}

std::string described_work(const LayerInfo& layer) {
  const auto text_of = [](const std::vector<TensorSpec>& specs) {
    return join(specs, " ", [](const TensorSpec& one) { return one.dtype + to_string(one.dims); });
  };
  return fmt::format("{} > {}, {} {} {} {} {}", text_of(layer.inputs), text_of(layer.outputs),
                     layer.weights_bytes, layer.structure && layer.structure->takes_strided,
                     layer.cache ? text_of(layer.cache->tensors) : "",
                     layer.cache ? layer.cache->window : 0,
                     layer.cache ? layer.cache->state_bytes : 0);
}

}  // namespace shardprof
