#include "worker/split/check.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <filesystem>

#include "common/error.hpp"
#include "worker/digest.hpp"
#include "worker/error_text.hpp"
#include "worker/shard.hpp"
#include "worker/values.hpp"

namespace shardprof {
namespace {

/// One batch on its way through the model.
struct Run {
  std::int64_t batch_size = 0;
  c10::IValue value;
  at::Tensor random_state;  // so that the layers draw the numbers that the model drew
};

Run start_run(const ModelInputs& inputs, std::int64_t batch_size) {
  return {batch_size, c10::ivalue::Tuple::create(inputs.at(batch_size)),
          at::detail::createCPUGenerator(batch_size).get_state()};
}

void advance(Run& run, Shard& shard, const std::string& what) {
  const std::string given = to_string(describe_tensors(run.value));
  at::Generator random = at::detail::getDefaultCPUGenerator();
  random.set_state(run.random_state);
  try {
    run.value = shard.forward(std::move(run.value));
  } catch (const std::exception& error) {
    throw Error(c10::str(what, " fails on ", given, ": ", cause_of(error)));
  }
  run.random_state = random.get_state();
}

/// A size that changes other than in proportion to the batch is recorded as it first was. With one
/// run to go by, the batch is a first dimension that equals the batch size.
std::vector<TensorSpec> specs_of(const std::vector<Run>& runs) {
  const std::int64_t batch_size = runs.front().batch_size;
  const std::vector<TensorInfo> small = describe_tensors(runs.front().value);
  const std::vector<TensorInfo> large = describe_tensors(runs.back().value);
  std::vector<TensorSpec> specs;
  for (std::size_t i = 0; i < small.size(); ++i) {
    TensorSpec& spec = specs.emplace_back(TensorSpec{.dtype = small[i].dtype});
    const Shape& sizes = small[i].sizes;
    const bool comparable = large.size() == small.size() && large[i].sizes.size() == sizes.size();
    for (std::size_t d = 0; d < sizes.size(); ++d) {
      const bool grows =
          runs.size() == 1
              ? d == 0 && sizes[d] == batch_size
              : comparable && sizes[d] > 0 && sizes[d] % batch_size == 0 &&
                    sizes[d] * runs.back().batch_size == large[i].sizes[d] * batch_size;
      spec.dims.push_back({grows ? sizes[d] / batch_size : sizes[d], grows});
    }
  }
  return specs;
}

/// Of the layer that is about to be given `value`.
void note_what_enters(Structure& layer, const c10::IValue& value,
                      const std::vector<at::Tensor>& model_inputs) {
  layer.takes_several = value.isTuple() && value.toTupleRef().size() > 1;
  for (const at::Tensor& tensor : tensors_in(value)) {
    const auto is_it = [&](const at::Tensor& input) { return input.is_same(tensor); };
    layer.takes_model_input |= std::ranges::any_of(model_inputs, is_it);
    layer.takes_strided |= tensor.layout() == c10::kStrided && !tensor.is_contiguous();
  }
}

std::vector<Digest> run_whole(const std::string& model_path, const ModelInputs& inputs,
                              const std::vector<std::int64_t>& batch_sizes) {
  const std::unique_ptr<Shard> model = load_shard({{.path = model_path}});
  return c10::fmap(batch_sizes, [&](std::int64_t batch_size) {
    Run run = start_run(inputs, batch_size);
    advance(run, *model, model_path);
    return digest_of(run.value);
  });
}

}  // namespace

void check_layers(const std::string& model_path, const std::string& folder,
                  const ModelInputs& inputs, const std::vector<std::int64_t>& batch_sizes,
                  Manifest& manifest) {
  const at::NoGradGuard no_autograd;
  // Each graph runs only twice, so profiling and optimising it would not pay.
  const torch::jit::GraphOptimizerEnabledGuard plain_execution(false);
  const std::vector<Digest> whole = run_whole(model_path, inputs, batch_sizes);

  const std::string fix = "; cut elsewhere with --at, and report this as a fault in shardprof";
  std::vector<Run> chain =
      c10::fmap(batch_sizes, [&](std::int64_t size) { return start_run(inputs, size); });
  std::vector<TensorSpec> specs = inputs.specs();
  const std::vector<at::Tensor> model_inputs = tensors_in(chain.back().value);
  for (LayerInfo& layer : manifest.layers) {
    if (layer.structure && &layer != manifest.layers.data()) {
      note_what_enters(*layer.structure, chain.back().value, model_inputs);
    }
    try {
      const auto shard = load_shard({{.path = std::filesystem::path(folder) / layer.file}});
      for (Run& run : chain) {
        advance(run, *shard, c10::str("the layer ", layer.name, " of ", model_path));
      }
    } catch (const Error& error) {
      throw Error(error.what() + fix);
    }
    layer.inputs = std::exchange(specs, specs_of(chain));
    layer.outputs = specs;
  }
  for (std::size_t i = 0; i < chain.size(); ++i) {
    const std::string gap = difference(digest_of(chain[i].value), whole[i]);
    if (gap.empty()) continue;
    throw Error(c10::str("the layers of ", model_path, " do not match the model at batch size ",
                         chain[i].batch_size, ": ", gap, fix));
  }
}

}  // namespace shardprof
