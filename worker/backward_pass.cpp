#include "worker/backward_pass.hpp"

#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include <set>

#include "worker/values.hpp"

namespace shardprof {
namespace {

namespace autograd = torch::autograd;

bool can_have_gradient(const at::Tensor& tensor) {
  return tensor.defined() && (tensor.is_floating_point() || tensor.is_complex());
}

/// The tensors whose gradients are wanted.
class Leaves {
 public:
  void add(const at::Tensor& tensor) {
    if (!can_have_gradient(tensor) || !seen_.insert(tensor.unsafeGetTensorImpl()).second) return;
    if (!tensor.requires_grad()) tensor.set_requires_grad(true);
    edges_.push_back(autograd::impl::gradient_edge(tensor));
  }
  const autograd::edge_list& edges() const { return edges_; }

 private:
  std::set<const c10::TensorImpl*> seen_;
  autograd::edge_list edges_;
};

/// Where the backward pass starts. It keeps no output alive.
struct Roots {
  autograd::edge_list edges;
  std::vector<std::pair<Shape, at::TensorOptions>> kinds;
};

Roots roots_of(const c10::IValue& output) {
  Roots roots;
  for (const at::Tensor& tensor : tensors_in(output)) {
    if (!tensor.requires_grad()) continue;
    roots.edges.push_back(autograd::impl::gradient_edge(tensor));
    roots.kinds.emplace_back(tensor.sizes().vec(), tensor.options().layout(at::kStrided));
  }
  return roots;
}

}  // namespace

BackwardResult backward_pass(Shard& shard, Device& device, const c10::IValue& input,
                             bool with_input_gradients,
                             const std::function<void(const c10::IValue&)>& take_output) {
  const c10::AutoGradMode with_autograd(true);
  Leaves leaves;
  for (const at::Tensor& parameter : shard.parameters()) leaves.add(parameter);
  const c10::IValue given = device.copy_in(input);
  for (const at::Tensor& tensor : tensors_in(given)) {
    if (with_input_gradients) leaves.add(tensor);
  }
  const std::uint64_t before = device.memory().allocated;
  Roots roots;
  {
    // On copies, which a layer may write to, and which the allocator counts if they are saved.
    const c10::IValue output =
        shard.forward(map_tensors(given, [](const at::Tensor& tensor) { return tensor.clone(); }));
    take_output(device.copy_out(
        map_tensors(output, [](const at::Tensor& tensor) { return tensor.detach(); })));
    roots = roots_of(output);
  }
  BackwardResult result;
  if (roots.edges.empty() || leaves.edges().empty()) return result;
  result.saved_bytes = std::max(device.memory().allocated, before) - before;

  autograd::variable_list gradients;
  for (const auto& [shape, options] : roots.kinds) gradients.push_back(at::ones(shape, options));
  device.synchronize();
  const auto start = std::chrono::steady_clock::now();
  const autograd::variable_list found = autograd::Engine::get_default_engine().execute(
      roots.edges, gradients, /*keep_graph=*/false, /*create_graph=*/false,
      /*accumulate_grad=*/false, leaves.edges());
  device.synchronize();
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return result;
}

}  // namespace shardprof
