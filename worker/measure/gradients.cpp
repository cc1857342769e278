#include "worker/measure/gradients.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <chrono>
#include <map>
#include <set>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include "worker/tensors/values.hpp"

namespace shardprof {

namespace autograd = torch::autograd;

namespace {

/// Kept, so that it counts in no reading of what a pass has saved.
at::Tensor one_element(const at::TensorOptions& options) {
  static std::map<std::string, at::Tensor> made;
  at::Tensor& tensor = made[c10::str(options.device(), options.dtype())];
  if (!tensor.defined()) tensor = at::zeros({}, options);
  return tensor;
}

}  // namespace

Graph::Graph(c10::IValue& value) {
  const c10::AutoGradMode with_autograd(true);
  value = map_tensors(detached(value), [&](const at::Tensor& leaf) {
    at::Tensor copy = leaf.clone();
    leaves_.push_back(leaf.requires_grad() ? leaf : at::Tensor());
    // It is there to receive a gradient, for which its shape is enough.
    if (leaf.requires_grad() && leaf.layout() == at::kStrided)
      leaf.set_data(one_element(leaf.options()).expand(leaf.sizes()));
    return copy;
  });
}

void Graph::end_at(const c10::IValue& output) {
  for (const at::Tensor& tensor : tensors_in(output)) {
    Root& root = roots_.emplace_back();
    if (!tensor.requires_grad()) continue;
    root = {autograd::impl::gradient_edge(tensor), tensor.sizes().vec(),
            tensor.options().layout(at::kStrided)};
  }
}

Gradients Graph::made_up_gradients() const {
  // Equal values would cancel in a softmax or a norm, and leave only zeros and denormals.
  constexpr std::int64_t period = 4099;
  constexpr double deviation = 0.01;
  const at::Tensor values =
      at::empty({period}).normal_(0, deviation, at::detail::createCPUGenerator(0));
  return c10::fmap(roots_, [&](const Root& root) {
    if (!root.is_wanted()) return at::Tensor();
    const std::int64_t count = c10::multiply_integers(root.sizes);
    return values.to(root.options)
        .repeat({count / period + 1})
        .narrow(0, 0, count)
        .view(root.sizes);
  });
}

void Graph::execute(const Gradients& of_outputs, const autograd::edge_list& wanted) const {
  autograd::edge_list edges;
  Gradients given;
  for (std::size_t i = 0; i < roots_.size(); ++i) {
    if (!roots_[i].is_wanted() || !of_outputs.at(i).defined()) continue;
    edges.push_back(roots_[i].edge);
    given.push_back(of_outputs[i]);
  }
  if (edges.empty()) return;
  autograd::Engine::get_default_engine().execute(edges, given, /*keep_graph=*/false,
                                                 /*create_graph=*/false,
                                                 /*accumulate_grad=*/wanted.empty(), wanted);
}

Gradients Graph::backward(const Gradients& of_outputs) const {
  execute(of_outputs, {});
  return c10::fmap(leaves_, [](const at::Tensor& leaf) {
    return leaf.defined() ? std::exchange(leaf.mutable_grad(), {}) : at::Tensor();
  });
}

void Graph::backward_without_adding(const Gradients& of_outputs,
                                    const std::vector<at::Tensor>& weights) const {
  std::set<const c10::TensorImpl*> seen;
  autograd::edge_list wanted;
  for (const std::vector<at::Tensor>* tensors : {&weights, &leaves_}) {
    for (const at::Tensor& tensor : *tensors) {
      if (tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second)
        wanted.push_back(autograd::impl::gradient_edge(tensor));
    }
  }
  if (!wanted.empty()) execute(of_outputs, wanted);
}

BackwardResult backward_pass(Shard& shard, Device& device, const c10::IValue& input,
                             bool with_input_gradients,
                             const std::function<void(const c10::IValue&)>& take_output) {
  const c10::AutoGradMode with_autograd(true);
  const std::vector<at::Tensor> weights = c10::filter(shard.parameters(), can_have_gradient);
  for (const at::Tensor& weight : weights) weight.set_requires_grad(true);
  const c10::IValue given = device.copy_in(input);
  const std::uint64_t before = device.memory().allocated;
  c10::IValue value = with_input_gradients ? wanting_gradients(given) : given;
  Graph graph(value);
  value = shard.forward(std::move(value));
  take_output(device.copy_out(detached(value)));
  graph.end_at(std::exchange(value, {}));
  if (!graph.has_backward()) return {};
  const std::uint64_t saved_bytes = std::max(device.memory().allocated, before) - before;
  const Gradients gradients = graph.made_up_gradients();
  return {seconds_on(device, [&] { graph.backward_without_adding(gradients, weights); }),
          saved_bytes};
}

double seconds_on(Device& device, const std::function<void()>& step) {
  device.synchronize();
  const auto start = std::chrono::steady_clock::now();
  step();
  device.synchronize();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace shardprof
