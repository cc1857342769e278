#include "orchestrator/model/manifest_file.hpp"

#include <functional>

#include "common/limits.hpp"
#include "orchestrator/io/document.hpp"
#include "orchestrator/io/tensor_yaml.hpp"

namespace shardprof {
namespace {

using yaml::Node;

constexpr int format_version = 1;

std::vector<std::string> read_texts(const Node& parent, std::string_view key) {
  return yaml::read_list(parent.section(key), std::mem_fn(&Node::as_text));
}

LayerInfo read_layer(const Node& node, int number) {
  if (const Node* declared = node.find("layer"); declared && declared->as_int(1) != number) {
    declared->reject(std::to_string(number) + ", as layers are listed once each and in order");
  }
  LayerInfo layer{.file = node.at("file").as_text(),
                  .name = node.text_or("name", ""),
                  .kind = node.text_or("kind", ""),
                  .modules = read_texts(node, "modules")};
  if (const Node* inputs = node.find("inputs")) layer.inputs = read_specs(*inputs);
  if (const Node* outputs = node.find("outputs")) layer.outputs = read_specs(*outputs);
  if (const Node* bytes = node.find("weights_bytes")) layer.weights_bytes = read_bytes(*bytes);
  if (const Node* shared = node.find("shared_weights")) {
    layer.shared_weights = read_shared_weights(*shared);
  }
  if (const Node* structure = node.find("structure")) layer.structure = read_structure(*structure);
  return layer;
}

Node layer_to_yaml(const LayerInfo& layer, int number) {
  Node node;
  node.set("layer", yaml::integer(number));
  node.set("file", yaml::text(layer.file));
  node.set("name", yaml::text(layer.name));
  node.set("kind", yaml::text(layer.kind));
  node.set("modules", yaml::list_of(layer.modules, yaml::text));
  node.set("inputs", specs_to_yaml(layer.inputs));
  node.set("outputs", specs_to_yaml(layer.outputs));
  node.set("weights_bytes", bytes_to_yaml(layer.weights_bytes));
  node.set("shared_weights", shared_weights_to_yaml(layer.shared_weights));
  if (layer.structure) node.set("structure", structure_to_yaml(*layer.structure));
  return node;
}

}  // namespace

Manifest parse_manifest(const std::string& text) {
  const Node root = read_document(text, format_version);
  const Node* fixed = root.find("fixed_batch_size");
  int number = 0;
  return {.model_name = root.text_or("model_name", ""),
          .dtype = root.text_or("dtype", ""),
          .fixed_batch_size = fixed != nullptr ? fixed->as_int(1, limits::batch_size) : 0,
          .warnings = read_texts(root, "warnings"),
          .layers = yaml::read_list(root.at("layers"),
                                    [&](const Node& node) { return read_layer(node, ++number); })};
}

Manifest read_manifest(const fs::path& path) {
  return yaml::in_file(path.string(), [&] { return parse_manifest(read_file(path)); });
}

std::string manifest_text(const Manifest& manifest) {
  Node root;
  root.set("format_version", yaml::integer(format_version));
  root.set("model_name", yaml::text(manifest.model_name));
  root.set("dtype", yaml::text(manifest.dtype));
  if (manifest.fixed_batch_size > 0) {
    root.set("fixed_batch_size", yaml::integer(manifest.fixed_batch_size));
  }
  root.set("warnings", yaml::list_of(manifest.warnings, yaml::text));
  int number = 0;
  root.set("layers", yaml::list_of(manifest.layers, [&](const LayerInfo& layer) {
             return layer_to_yaml(layer, ++number);
           }));
  return write_document(root);
}

}  // namespace shardprof
