#include "worker/split/check.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <array>
#include <filesystem>

#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/error_text.hpp"
#include "worker/inputs.hpp"
#include "worker/shard.hpp"
#include "worker/values.hpp"

namespace shardprof {
namespace {

/// The smallest that will do: at 1, `squeeze` drops the batch and broadcasting hides mistakes.
constexpr std::array<std::int64_t, 2> batch_sizes = {2, 3};

/// One batch on its way through the model.
struct Run {
  std::int64_t batch_size = 0;
  c10::IValue value;
  at::Tensor random_state;  // so that the layers draw the numbers that the model drew
};
using Runs = std::array<Run, batch_sizes.size()>;

Runs start_runs(const std::vector<TensorSpec>& inputs) {
  Runs runs;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    runs[i] = {batch_sizes[i], c10::ivalue::Tuple::create(make_inputs(inputs, batch_sizes[i])),
               at::detail::createCPUGenerator(i).get_state()};
  }
  return runs;
}

void advance(Runs& runs, const std::string& path, const std::string& what, const std::string& fix) {
  const std::unique_ptr<Shard> shard = load_script_shard({{.path = path}});
  at::Generator random = at::detail::getDefaultCPUGenerator();
  for (Run& run : runs) {
    const std::string given = to_string(describe_tensors(run.value));
    random.set_state(run.random_state);
    try {
      run.value = shard->forward(std::move(run.value));
    } catch (const std::exception& error) {
      throw Error(c10::str(what, " fails on ", given, ": ", cause_of(error), "; ", fix));
    }
    run.random_state = random.get_state();
  }
}

/// A size that changes other than in proportion to the batch is recorded as it first was.
std::vector<TensorSpec> specs_of(const Runs& runs) {
  const std::vector<TensorInfo> small = describe_tensors(runs[0].value);
  const std::vector<TensorInfo> large = describe_tensors(runs[1].value);
  std::vector<TensorSpec> specs;
  for (std::size_t i = 0; i < small.size(); ++i) {
    TensorSpec& spec = specs.emplace_back(TensorSpec{.dtype = small[i].dtype});
    const Shape& sizes = small[i].sizes;
    const bool comparable = large.size() == small.size() && large[i].sizes.size() == sizes.size();
    for (std::size_t d = 0; d < sizes.size(); ++d) {
      const bool grows = comparable && sizes[d] > 0 &&
                         sizes[d] * runs[1].batch_size == large[i].sizes[d] * runs[0].batch_size;
      spec.dims.push_back({grows ? sizes[d] / runs[0].batch_size : sizes[d], grows});
    }
  }
  return specs;
}

at::Tensor dense(const at::Tensor& tensor) {
  return tensor.is_quantized() ? tensor.dequantize() : tensor.to_dense();
}

/// The same operators run in the same order, so only the alignment of weights can change a result.
bool close(const at::Tensor& actual, const at::Tensor& expected) {
  if (!expected.is_floating_point() && !expected.is_complex()) return actual.equal(expected);
  const double tolerance = expected.element_size() <= 2 ? 1e-2 : 1e-5;
  return actual.allclose(expected, tolerance, tolerance, /*equal_nan=*/true);
}

/// How the chain's output differs from the model's; empty if it does not.
std::string difference(const c10::IValue& chain, const c10::IValue& whole) {
  if (describe_tensors(chain) != describe_tensors(whole)) {
    return "they give " + to_string(describe_tensors(chain)) + " for its " +
           to_string(describe_tensors(whole));
  }
  const std::vector<at::Tensor> actual = c10::fmap(tensors_in(chain), dense);
  const std::vector<at::Tensor> expected = c10::fmap(tensors_in(whole), dense);
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (close(actual[i], expected[i])) continue;
    const at::Tensor gap = actual[i].to(at::kComplexDouble).sub(expected[i].to(at::kComplexDouble));
    return c10::str("output ", i + 1, " is off by up to ", gap.abs().max().item<double>());
  }
  return "";
}

}  // namespace

void check_layers(const std::string& model_path, const std::string& folder,
                  const std::vector<TensorSpec>& inputs, Manifest& manifest) {
  const at::NoGradGuard no_autograd;
  // Each graph runs only twice, so profiling and optimising it would not pay.
  const torch::jit::GraphOptimizerEnabledGuard plain_execution(false);

  Runs whole = start_runs(inputs);
  advance(whole, model_path, model_path,
          "check the shapes given with -s, and that tracing has not fixed the batch size");

  const std::string fix = "cut elsewhere with --at, and report this as a fault in shardprof";
  Runs chain = start_runs(inputs);
  std::vector<TensorSpec> specs = inputs;
  for (LayerInfo& layer : manifest.layers) {
    advance(chain, std::filesystem::path(folder) / layer.file,
            c10::str("the layer ", layer.name, " of ", model_path), fix);
    layer.inputs = std::exchange(specs, specs_of(chain));
    layer.outputs = specs;
  }
  for (std::size_t i = 0; i < chain.size(); ++i) {
    const std::string gap = difference(chain[i].value, whole[i].value);
    if (gap.empty()) continue;
    throw Error(c10::str("the layers of ", model_path, " do not match the model at batch size ",
                         chain[i].batch_size, ": ", gap, "; ", fix));
  }
}

}  // namespace shardprof
