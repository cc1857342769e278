// A .pt2 file with a layer in it: one of ours, which docs/formats.md describes, or a package that
// was compiled by other means and holds its own weights.
#pragma once

#include <ATen/core/Tensor.h>
#include <caffe2/serialize/inline_container.h>
#include <functional>
#include <memory>

#include "common/hasher.hpp"
#include "worker/runtimes/aoti/target.hpp"

namespace shardprof {

/// A layer of ours. Its graph takes the arguments, and then the weights.
struct LayerGraph {
  struct Argument {
    at::ScalarType type = at::kFloat;
    std::vector<std::string> shape;  // numbers, and names for the sizes that may vary
    bool channels_last = false;
  };
  struct Weight {
    std::string name;
    at::ScalarType type = at::kFloat;
    Shape sizes;
    Shape strides;
  };

  std::string key;  // the same for layers that one package can run
  std::vector<Argument> arguments;
  std::vector<Weight> weights;
  /// By their places among the outputs, the arguments that are handed on as they are.
  std::map<std::size_t, std::size_t> passed;
  bool changes_weights = false;
  std::vector<std::string> trained;  // Only an eager layer has any: the names of those weights.
};

class PackageFile {
 public:
  static bool is_one(const std::string& path);

  explicit PackageFile(const std::string& path);

  const std::optional<LayerGraph>& graph() const { return graph_; }
  /// That a package without a graph was compiled for.
  bool is_for_cpu() const;

  /// Leaves out compiled code that can be made again.
  void hash(Hasher& hasher) const;
  /// Those of the graph, in order. It reads none that `known` gives.
  std::vector<at::Tensor> read_weights(
      const std::function<at::Tensor(const std::string& name)>& known) const;
  /// With the weights that it refers to.
  void copy_to(const std::string& output) const;

  /// Whether the cache or the file has its code for that target.
  bool is_compiled_for(const Target& target) const;
  /// The folder of that code in the cache, which it fills from the file if need be. Throws if there
  /// is none.
  std::filesystem::path unpacked_for(const Target& target) const;

 private:
  std::string read(const std::string& record) const;
  at::Tensor read_bytes(const std::string& record) const;
  at::Tensor with_values(at::Tensor bytes) const;
  std::map<std::string, std::string> metadata() const;
  std::filesystem::path folder_for(const Target& target) const;
  std::string obstacle_on(const Target& target) const;

  std::string path_;
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> archive_;
  std::vector<std::string> records_;
  std::optional<LayerGraph> graph_;
};

}  // namespace shardprof
