#include "worker/runtimes/aoti/aoti.hpp"

#include "worker/runtimes/aoti/compiled_shard.hpp"
#include "worker/runtimes/aoti/package_file.hpp"
#include "worker/tensors/model_inputs.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

class Aoti final : public Runtime {
 public:
  /// A package's code is loaded apart from the weights, and takes no set-up.
  void prime() const override {}
  bool recognises(const std::string& path) const override { return PackageFile::is_one(path); }
  void hash(const std::string& path, Hasher& hasher) const override {
    PackageFile(path).hash(hasher);
  }
  bool load_libraries(const std::string& /*path*/) const override { return false; }

  std::string hash_computation(const std::string& path) const override {
    const PackageFile file(path);
    if (const auto& graph = file.graph()) return graph->key;
    Hasher hasher;  // its code cannot be told from its weights
    file.hash(hasher);
    return hasher.hex();
  }

  void embed_weights(const msg::EmbedWeights& request) const override {
    PackageFile(request.path).copy_to(request.output);
  }

  msg::WeightTypes weight_types(const std::string& path) const override {
    std::map<std::string, std::uint64_t> bytes{{"", 0}};
    for (const at::Tensor& weight : load({{.path = path}})->tensors()) {
      if (weight.is_floating_point()) bytes[dtype_name(weight.scalar_type())] += weight.nbytes();
    }
    return {std::ranges::max_element(bytes, {}, &decltype(bytes)::value_type::second)->first};
  }

  c10::IValue make_inputs(const msg::MakeInputs& request, msg::MadeInputs& reply) const override {
    std::vector<TensorSpec> known = request.declared;
    if (const PackageFile file(request.layer_path); const auto& graph = file.graph()) {
      known.resize(graph->arguments.size());
      for (std::size_t i = 0; i < known.size(); ++i)
        known[i].dtype = dtype_name(graph->arguments[i].type);
    }
    std::vector<c10::Argument> parameters;
    parameters.reserve(known.size());
    for (const TensorSpec& spec : known) parameters.emplace_back(spec.name);
    // Another's package does not say how many tensors it takes.
    if (known.empty()) parameters.emplace_back("inputs", c10::ListType::ofTensors());
    return ModelInputs(parameters, known, request.file,
                       request.specs.empty() ? request.declared : request.specs,
                       request.model_dtype)
        .make(request, reply);
  }

  std::unique_ptr<Shard> load(const std::vector<msg::LayerFile>& files) const override {
    return load_compiled_shard(files);
  }
};

}  // namespace

const Runtime& aoti_runtime() {
  static const Aoti runtime;
  return runtime;
}

msg::Uncompiled find_uncompiled(const msg::FindUncompiled& request) {
  const Target target(request.device);
  msg::Uncompiled found{target.text, target.folder()};
  for (const std::string& path : request.paths) {
    // What is wrong with any other file is told once it is loaded.
    if (!PackageFile::is_one(path)) continue;
    const PackageFile file(path);
    if (file.graph() && !file.is_compiled_for(target)) found.paths.push_back(path);
  }
  return found;
}

}  // namespace shardprof
