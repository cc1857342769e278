// How results files and manifests spell tensors, weights and modules.
#pragma once

#include "common/manifest.hpp"
#include "orchestrator/io/yaml.hpp"

namespace shardprof {

yaml::Node specs_to_yaml(const std::vector<TensorSpec>& specs);
std::vector<TensorSpec> read_specs(const yaml::Node& node);

yaml::Node shapes_to_yaml(const std::vector<Shape>& shapes);
std::vector<Shape> read_shapes(const yaml::Node& node);

yaml::Node shared_weights_to_yaml(const SharedWeights& weights);
SharedWeights read_shared_weights(const yaml::Node& node);

yaml::Node structure_to_yaml(const Structure& structure);
Structure read_structure(const yaml::Node& node);

yaml::Node bytes_to_yaml(std::uint64_t bytes);
std::uint64_t read_bytes(const yaml::Node& node);

}  // namespace shardprof
