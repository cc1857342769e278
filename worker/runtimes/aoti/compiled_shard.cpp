#include "worker/runtimes/aoti/compiled_shard.hpp"

#include <cstring>
#include <set>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/version.h>

#include "common/text.hpp"
#include "worker/runtimes/aoti/package_file.hpp"
#include "worker/tensors/error_text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

using Loader = torch::inductor::AOTIModelPackageLoader;
using Tensors = std::vector<at::Tensor>;

std::shared_ptr<Loader> load_package(const std::filesystem::path& folder, const std::string& path,
                                     c10::Device device) {
  // Older loaders take only a file, and every worker that is killed would leave its copy behind.
  if (std::pair(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR) < std::pair(2, 13))
    throw Error("compiled layers need PyTorch 2.13 or later, and this is " TORCH_VERSION);
  // Otherwise compiled code takes any tensor for one of the shape and type that it expects.
  ::setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", /*overwrite=*/0);
  try {
    // Otherwise a runner waits for the GPU to end its last call. Equal layers share one, so the CPU
    // could not queue a layer's kernels while those of the layer before are running.
    return std::make_shared<Loader>(folder, "model", /*run_single_threaded=*/true,
                                    /*num_runners=*/1, device.index());
  } catch (const std::exception& error) {
    throw Error(c10::str("cannot load the code of ", path, " (", cause_of(error),
                         "); if it is from another machine or version than PyTorch " TORCH_VERSION
                         ", compile it here"));
  }
}

/// Compiled code does not check that two sizes which may vary are equal.
void check_arguments(const std::vector<LayerGraph::Argument>& arguments, const Tensors& given) {
  std::map<std::string_view, std::int64_t> named;
  const auto size_fits = [&](const std::string& expected, std::int64_t size) {
    return std::isdigit(expected[0]) != 0 ? std::stoll(expected) == size
                                          : named.emplace(expected, size).first->second == size;
  };
  const auto fits = [&](const LayerGraph::Argument& argument, const at::Tensor& tensor) {
    return argument.type == tensor.scalar_type() &&
           std::ranges::equal(argument.shape, tensor.sizes(), size_fits);
  };
  if (std::ranges::equal(arguments, given, fits)) return;
  const auto text = [](const LayerGraph::Argument& argument) {
    return c10::str(c10::getDtypeNames(argument.type).first, "[", join(argument.shape, ", "), "]");
  };
  throw Error(c10::str("it was compiled for ", join(arguments, ", ", text), " but is given ",
                       to_string(c10::fmap(given, describe)),
                       "; export the model for these inputs"));
}

struct CompiledLayer {
  std::string path;
  std::optional<LayerGraph> graph;
  Tensors weights;
  std::shared_ptr<Loader> loader;

  Tensors run(Tensors given) const {
    if (!graph) return loader->boxed_run(std::move(given));
    check_arguments(graph->arguments, given);
    for (std::size_t i = 0; i < given.size(); ++i) {
      given[i] =
          given[i].contiguous(graph->arguments[i].channels_last ? at::MemoryFormat::ChannelsLast
                                                                : at::MemoryFormat::Contiguous);
    }
    std::map<std::size_t, at::Tensor> passed;
    for (const auto& [place, argument] : graph->passed) passed[place] = given.at(argument);
    given.insert(given.end(), weights.begin(), weights.end());
    Tensors outputs = loader->boxed_run(std::move(given));
    for (auto& [place, tensor] : passed)
      outputs.insert(outputs.begin() + static_cast<std::ptrdiff_t>(place), std::move(tensor));
    return outputs;
  }

  /// For a package that holds its weights.
  void load_whole(const Target& target) {
    loader = load_package(PackageFile(path).unpacked_for(target), path, target.device);
    for (const auto& [name, tensor] : loader->get_runner()->extract_constants_map(false))
      weights.push_back(tensor);
  }
};

class CompiledShard final : public Shard {
 public:
  explicit CompiledShard(const std::vector<msg::LayerFile>& files)
      : first_layer_(files.at(0).layer) {
    std::map<std::string, at::Tensor> shared;
    for (const msg::LayerFile& file : files) {
      const PackageFile package(file.path);
      CompiledLayer& layer = layers_.emplace_back(CompiledLayer{file.path, package.graph()});
      if (!layer.graph) {
        if (package.is_for_cpu()) layer.load_whole(Target("cpu"));
        continue;
      }
      layer.weights = package.read_weights([&](const std::string& name) {
        return file.shared_weights.contains(name) ? shared[name] : at::Tensor();
      });
      for (std::size_t i = 0; i < layer.weights.size(); ++i) {
        const std::string& name = layer.graph->weights[i].name;
        if (file.shared_weights.contains(name)) shared[name] = layer.weights[i];
      }
    }
    if (files[0].cache) cache_.emplace(files);
  }

  void move_to(c10::Device device) override {
    const Target target(device.str());
    device_ = device;
    std::map<std::string, std::shared_ptr<Loader>> loaders;
    std::map<const c10::TensorImpl*, at::Tensor> moved;
    for (CompiledLayer& layer : layers_) {
      if (!layer.graph) {
        if (!layer.loader || !device.is_cpu()) layer.load_whole(target);
        continue;
      }
      std::shared_ptr<Loader>& loader = loaders[layer.graph->key];
      if (!loader)
        loader = load_package(PackageFile(layer.path).unpacked_for(target), layer.path, device);
      layer.loader = loader;
      for (at::Tensor& weight : layer.weights) {
        at::Tensor& there = moved[weight.unsafeGetTensorImpl()];
        if (!there.defined()) there = weight.to(device);
        weight = there;
      }
    }
  }

  c10::IValue forward(c10::IValue value) override {
    Tensors tensors = tensors_in(std::exchange(value, {}));
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      try {
        if (cache_) {
          tensors.at(0) = tensors.at(0).contiguous();
          for (const c10::IValue& state : cache_->arguments(i, tensors[0].size(0)))
            tensors.push_back(state.toTensor().to(device_));
        }
        tensors = layers_[i].run(std::move(tensors));
      } catch (const std::exception& error) {
        if (layers_.size() == 1) throw;
        throw Error(c10::str("in layer ", first_layer_ + i, ", ", cause_of(error)));
      }
    }
    if (tensors.size() == 1) return std::move(tensors[0]);
    return c10::ivalue::Tuple::create(std::vector<c10::IValue>(tensors.begin(), tensors.end()));
  }

  std::vector<at::Tensor> tensors() const override {
    Tensors all;
    std::set<const c10::TensorImpl*> seen;
    for (const CompiledLayer& layer : layers_) {
      std::ranges::copy_if(layer.weights, std::back_inserter(all), [&](const at::Tensor& weight) {
        return seen.insert(weight.unsafeGetTensorImpl()).second;
      });
    }
    return all;
  }

  std::uint64_t weights_bytes() const override {
    return total_bytes(c10::fmap(tensors(), describe));
  }

  bool has_side_effects() const override {
    return std::ranges::any_of(layers_, [](const CompiledLayer& layer) {
      return layer.graph && layer.graph->changes_weights;
    });
  }

  KvCache* cache() override { return cache_ ? &*cache_ : nullptr; }

 private:
  int first_layer_;
  c10::Device device_ = c10::kCPU;
  std::vector<CompiledLayer> layers_;
  std::optional<FixedCache> cache_;
};

}  // namespace

std::unique_ptr<Shard> load_compiled_shard(const std::vector<msg::LayerFile>& files) {
  return std::make_unique<CompiledShard>(files);
}

}  // namespace shardprof
