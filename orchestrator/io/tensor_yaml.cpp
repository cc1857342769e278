#include "orchestrator/io/tensor_yaml.hpp"

#include <functional>

#include "common/limits.hpp"
#include "common/text.hpp"

namespace shardprof {
namespace {

std::int64_t read_size(const yaml::Node& node) { return node.as_int(0, limits::tensor_elements); }

Dim read_dim(const yaml::Node& node) {
  if (trim(node.scalar) == "batch") return {.size = 1, .per_sample = true};
  const std::vector<std::string> factors = split(node.scalar, '*');
  if (factors.size() != 2 || trim(factors[1]) != "batch") return {.size = read_size(node)};
  yaml::Node factor = node;
  factor.scalar = factors[0];
  return {.size = read_size(factor), .per_sample = true};
}

}  // namespace

yaml::Node specs_to_yaml(const std::vector<TensorSpec>& specs) {
  return yaml::list_of(specs, [](const TensorSpec& spec) {
    yaml::Node node = yaml::map();
    if (!spec.name.empty()) node.set("name", yaml::text(spec.name));
    node.set("dtype", yaml::text(spec.dtype));
    node.set("shape", yaml::list_of(spec.dims, [](const Dim& dim) {
               return dim.per_sample ? yaml::text(to_string(dim)) : yaml::integer(dim.size);
             }));
    if (spec.limit > 0) node.set("limit", yaml::integer(spec.limit));
    return node;
  });
}

std::vector<TensorSpec> read_specs(const yaml::Node& node) {
  return yaml::read_list(node, [](const yaml::Node& item) {
    const yaml::Node* limit = item.find("limit");
    return TensorSpec{.name = item.text_or("name", ""),
                      .dtype = item.text_or("dtype", ""),
                      .dims = yaml::read_list(item.at("shape"), read_dim),
                      .limit = limit != nullptr ? limit->as_int(0) : 0};
  });
}

yaml::Node shapes_to_yaml(const std::vector<Shape>& shapes) {
  return yaml::list_of(shapes,
                       [](const Shape& shape) { return yaml::list_of(shape, yaml::integer); });
}

std::vector<Shape> read_shapes(const yaml::Node& node) {
  return yaml::read_list(node, [&](const yaml::Node& shape) {
    if (shape.kind != yaml::Node::Kind::list) {
      throw yaml::BadValue(shape.line, node.key + " must be a list of lists, such as [[197, 768]]");
    }
    return yaml::read_list(shape, read_size);
  });
}

yaml::Node shared_weights_to_yaml(const SharedWeights& weights) {
  yaml::Node node = yaml::map();
  for (const auto& [id, bytes] : weights) node.set(id, bytes_to_yaml(bytes));
  return node;
}

SharedWeights read_shared_weights(const yaml::Node& node) {
  SharedWeights weights;
  for (const yaml::Node& item : node.as_map()) weights[item.key] = read_bytes(item);
  return weights;
}

yaml::Node bytes_to_yaml(std::uint64_t bytes) {
  return yaml::integer(static_cast<std::int64_t>(bytes));
}

std::uint64_t read_bytes(const yaml::Node& node) {
  return static_cast<std::uint64_t>(node.as_int(0));
}

constexpr std::array structure_flags{std::pair{"mid_block", &Structure::mid_block},
                                     std::pair{"takes_several", &Structure::takes_several},
                                     std::pair{"takes_model_input", &Structure::takes_model_input},
                                     std::pair{"takes_strided", &Structure::takes_strided}};

yaml::Node structure_to_yaml(const Structure& structure) {
  yaml::Node node;
  if (!structure.module.empty()) node.set("module", yaml::text(structure.module));
  node.set("blocks", yaml::integer(structure.blocks));
  for (const auto& [key, field] : structure_flags) {
    if (structure.*field) node.set(key, yaml::boolean(true));
  }
  if (!structure.holds.empty()) node.set("holds", yaml::list_of(structure.holds, yaml::text));
  return node;
}

Structure read_structure(const yaml::Node& node) {
  Structure structure{
      .module = node.text_or("module", ""),
      .blocks = static_cast<int>(node.at("blocks").as_int(0, limits::layers)),
      .holds = yaml::read_list(node.section("holds"), std::mem_fn(&yaml::Node::as_text))};
  for (const auto& [key, field] : structure_flags) {
    if (const yaml::Node* flag = node.find(key)) structure.*field = flag->as_bool();
  }
  return structure;
}

}  // namespace shardprof
