#include "worker/measure/trainer.hpp"

#include <ATen/Context.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_addcdiv.h>
#include <ATen/ops/_foreach_addcmul.h>
#include <ATen/ops/_foreach_div.h>
#include <ATen/ops/_foreach_lerp.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_sqrt.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/full.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>
#include <cmath>

#include "worker/tensors/error_text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

// So small that any number of steps on made-up data leaves the activations as they were.
constexpr double learning_rate = 1e-6;
// The defaults of torch.optim.AdamW.
constexpr double weight_decay = 0.01;
constexpr double keep_mean = 0.9;
constexpr double keep_square = 0.999;
constexpr double adam_epsilon = 1e-8;

bool has_few_bits(const at::Tensor& tensor) { return tensor.element_size() < 4; }

/// Scores for classes or tokens get a cross-entropy, and other outputs their mean square.
at::Tensor loss_of(const at::Tensor& output, std::int64_t number) {
  constexpr std::int64_t label_step = 7919;
  const at::Tensor values = has_few_bits(output) ? output.to(at::kFloat) : output;
  if (values.is_complex()) return values.abs().square().mean();
  if (values.dim() < 2 || values.dim() > 3 || values.size(-1) < 2) return values.square().mean();
  const at::Tensor rows = values.flatten(0, -2);
  const at::Tensor places = at::arange(rows.size(0), rows.options().dtype(at::kLong));
  return at::cross_entropy_loss(rows, places.mul(label_step).add(number).remainder(rows.size(1)));
}

void seed(c10::Device device, std::uint64_t value) {
  for (const c10::Device own : {c10::Device(c10::kCPU), device}) {
    if (!own.is_cpu() && !own.is_cuda()) continue;
    at::Generator generator = at::globalContext().defaultGenerator(own);
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(value);
  }
}

/// Tells later which of a value's tensors something else has kept alive.
class Watched {
 public:
  explicit Watched(const c10::IValue& value) {
    for (const at::Tensor& tensor : tensors_in(value)) {
      const c10::Storage storage = tensor.has_storage() ? tensor.storage() : c10::Storage();
      storages_.emplace_back(storage.getWeakStorageImpl(), storage ? storage.nbytes() : 0);
    }
  }

  std::vector<std::uint64_t> kept_bytes() const {
    return c10::fmap(storages_,
                     [](const auto& one) { return one.first.expired() ? 0 : one.second; });
  }

 private:
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, std::uint64_t>> storages_;
};

std::uint64_t bytes_wanting_gradients(const c10::IValue& value) {
  std::uint64_t bytes = 0;
  for (const at::Tensor& tensor : tensors_in(value))
    bytes += tensor.requires_grad() ? describe(tensor).bytes : 0;
  return bytes;
}

}  // namespace

Trainer::Trainer(Shard& shard, Device& device, const std::vector<msg::LayerFile>& files,
                 bool has_loss, std::optional<Optimizer> optimizer)
    : shard_(shard),
      device_(device),
      first_layer_(files.at(0).layer),
      layers_(files.size()),
      has_loss_(has_loss),
      optimizer_(optimizer),
      weights_(shard.start_training()) {
  const c10::NoGradGuard no_autograd;
  for (const auto& [name, weight, is_shared] : weights_) {
    weight.mutable_grad() = at::zeros_like(weight);
    memory_.gradient_bytes += weight.nbytes();
    if (is_shared) memory_.shared_gradients[name] = weight.nbytes();
    State& state = states_.emplace_back();
    if (optimizer && has_few_bits(weight)) {
      state.master = weight.to(at::kFloat);
      memory_.master_bytes += state.master.nbytes();
    }
    if (optimizer != Optimizer::adamw) continue;
    state.mean = at::zeros_like(state.master.defined() ? state.master : weight);
    // As after some steps. The root of an exact zero takes a slow path in some libraries.
    constexpr double small_square = 1e-12;
    state.mean_square = at::full_like(state.mean, small_square);
    memory_.optimizer_bytes += 2 * state.mean.nbytes();
  }
}

c10::IValue Trainer::run(std::size_t first, std::size_t end, c10::IValue value,
                         std::int64_t number) {
  const c10::AutoGradMode with_autograd(true);
  for (std::size_t index = first; index < end; ++index) {
    seed(device_.id(), number * limits::layers + first_layer_ + index);
    value = shard_.forward_layer(index, std::move(value));
  }
  return value;
}

c10::IValue Trainer::with_loss(c10::IValue output, std::size_t end, std::int64_t number) const {
  if (!has_loss_ || end < layers_) return output;
  const c10::AutoGradMode with_autograd(true);
  at::Tensor sum;
  for (const at::Tensor& tensor : tensors_in(output)) {
    if (!tensor.requires_grad() || tensor.numel() == 0) continue;
    const at::Tensor own = loss_of(tensor, number).to(at::kFloat);
    sum = sum.defined() ? sum.add(own) : own;
  }
  if (sum.defined()) return sum;
  throw Error(
      "no output of the model has a derivative by a weight that is trained, so there is no loss; "
      "unfreeze a weight, or return the values before argmax or detach");
}

Trainer::Held Trainer::forward(c10::IValue input, std::int64_t number, bool recomputes) {
  Held held{.number = number};
  // Even where it is dropped, the graph tells which outputs want a gradient.
  for (std::size_t first = 0; first < layers_;) {
    const std::size_t end = recomputes ? first + 1 : layers_;
    if (recomputes && first == 0) {
      const c10::AutoGradMode with_autograd(true);
      input = detached(map_tensors(input, [](const at::Tensor& given) { return given.clone(); }));
    }
    if (recomputes) held.inputs.push_back(input);
    Graph graph(input);
    input = with_loss(run(first, end, std::move(input), number), end, number);
    graph.end_at(input);
    input = detached(input);
    if (!recomputes) {
      held.graph = std::move(graph);
    } else if (!graph.has_backward()) {
      held.inputs.back() = c10::IValue();
    }
    first = end;
  }
  held.output = std::move(input);
  return held;
}

Gradients Trainer::backward(Held held, Gradients of_outputs) {
  if (held.graph) return held.graph->backward(of_outputs);
  for (std::size_t end = layers_; end > 0; --end) {
    c10::IValue value = std::move(held.inputs[end - 1]);
    if (value.isNone()) return {};
    Graph graph(value);
    graph.end_at(with_loss(run(end - 1, end, std::move(value), held.number), end, held.number));
    of_outputs = graph.backward(of_outputs);
  }
  return of_outputs;
}

Gradients Trainer::loss_gradient(int microbatches) const {
  return {at::full({}, 1.0 / microbatches, at::TensorOptions(device_.id()))};
}

/// The operators of torch.optim's loop over the weights, which is its default on a CPU.
void Trainer::update(const at::Tensor& weight, const State& state) const {
  const at::Tensor& exact = state.master.defined() ? state.master : weight;
  const at::Tensor gradient = weight.grad().to(exact.scalar_type());
  if (optimizer_ == Optimizer::sgd) {
    exact.add_(gradient, -learning_rate);
  } else {
    exact.mul_(1 - learning_rate * weight_decay);
    state.mean.lerp_(gradient, 1 - keep_mean);
    state.mean_square.mul_(keep_square).addcmul_(gradient, gradient, 1 - keep_square);
    const at::Tensor scale = state.mean_square.sqrt()
                                 .div(std::sqrt(1 - std::pow(keep_square, updates_)))
                                 .add_(adam_epsilon);
    exact.addcdiv_(state.mean, scale, -learning_rate / (1 - std::pow(keep_mean, updates_)));
  }
  if (state.master.defined()) weight.copy_(state.master);
}

/// The operators of torch.optim's `foreach`, which is its default on an accelerator. Each works on
/// all the weights, so its temporary tensors are as large as those together.
void Trainer::update_together() const {
  std::vector<at::Tensor> exact;
  std::vector<at::Tensor> gradients;
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    exact.push_back(states_[i].master.defined() ? states_[i].master : weights_[i].tensor);
    gradients.push_back(weights_[i].tensor.grad().to(exact[i].scalar_type()));
  }
  if (optimizer_ == Optimizer::sgd) {
    at::_foreach_add_(exact, gradients, -learning_rate);
  } else {
    const auto means = c10::fmap(states_, [](const State& one) { return one.mean; });
    const auto squares = c10::fmap(states_, [](const State& one) { return one.mean_square; });
    at::_foreach_mul_(exact, 1 - learning_rate * weight_decay);
    at::_foreach_lerp_(means, gradients, 1 - keep_mean);
    at::_foreach_mul_(squares, keep_square);
    at::_foreach_addcmul_(squares, gradients, gradients, 1 - keep_square);
    const std::vector<at::Tensor> scales = at::_foreach_sqrt(squares);
    at::_foreach_div_(scales, std::sqrt(1 - std::pow(keep_square, updates_)));
    at::_foreach_add_(scales, adam_epsilon);
    at::_foreach_addcdiv_(exact, means, scales,
                          -learning_rate / (1 - std::pow(keep_mean, updates_)));
  }
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    if (states_[i].master.defined()) weights_[i].tensor.copy_(states_[i].master);
  }
}

void Trainer::update_by_shard() const {
  std::vector<at::Tensor> tensors;
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    const auto& [master, mean, mean_square] = states_[i];
    if (master.defined()) master.mutable_grad() = weights_[i].tensor.grad().to(at::kFloat);
    tensors.push_back(master.defined() ? master : weights_[i].tensor);
    if (mean.defined()) tensors.insert(tensors.end(), {mean, mean_square});
  }
  shard_.step(optimizer_.value(), learning_rate, tensors);
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    if (!states_[i].master.defined()) continue;
    states_[i].master.mutable_grad().reset();
    weights_[i].tensor.copy_(states_[i].master);
  }
}

void Trainer::update() {
  const c10::NoGradGuard no_autograd;
  ++updates_;
  if (shard_.has_own_optimizer() && !weights_.empty()) {
    update_by_shard();
  } else if (device_.id().is_cpu()) {
    for (std::size_t i = 0; i < weights_.size(); ++i) update(weights_[i].tensor, states_[i]);
  } else if (!weights_.empty()) {
    update_together();
  }
  clear_gradients();
}

void Trainer::clear_gradients() {
  for (const TrainedWeight& weight : weights_) weight.tensor.grad().zero_();
}

std::int64_t Trainer::count_gradient_writes() const {
  std::int64_t writes = 0;
  for (const TrainedWeight& weight : weights_) writes += weight.tensor.grad()._version();
  return writes;
}

PassResult Trainer::timed_pass(const c10::IValue& input,
                               const std::function<void(const c10::IValue&)>& look) {
  const c10::AutoGradMode with_autograd(true);
  PassParts parts;
  c10::IValue value;
  parts.copy_in_s = seconds_on(device_, [&] { value = detached(device_.copy_in(input)); });
  const bool is_asked = bytes_wanting_gradients(value) > 0 || !weights_.empty();
  const std::uint64_t input_bytes = total_bytes(describe_tensors(value));
  Graph graph(value);
  const Watched inputs(value);
  PassResult result;
  result.bytes_before = device_.memory().allocated;
  for (const std::uint64_t bytes : inputs.kept_bytes()) result.bytes_before -= bytes;
  device_.reset_peak();

  shard_.take_entry_s();
  double forward_s = seconds_on(device_, [&] { value = run(0, layers_, std::move(value), 0); });
  forward_s -= std::min(shard_.take_entry_s(), forward_s);
  {
    c10::IValue output;
    parts.copy_out_s = seconds_on(device_, [&] { output = device_.copy_out(detached(value)); });
    if (look) look(output);
  }
  const Watched outputs(value);
  memory_.gradient_out_bytes = bytes_wanting_gradients(value);
  if (has_loss_) {
    parts.copy_out_s = 0;
    forward_s += seconds_on(device_, [&] { value = with_loss(std::move(value), layers_, 0); });
  }
  graph.end_at(std::exchange(value, {}));
  saved_bytes_ = std::max(device_.memory().allocated, result.bytes_before) - result.bytes_before;
  memory_.saved_inputs = inputs.kept_bytes();
  memory_.saved_outputs = outputs.kept_bytes();
  memory_.recomputed_bytes = graph.has_backward() ? input_bytes : 0;

  const Gradients given = has_loss_ ? loss_gradient(1) : graph.made_up_gradients();
  const std::int64_t writes = count_gradient_writes();
  Gradients found;
  try {
    parts.compute_s = forward_s + seconds_on(device_, [&] { found = graph.backward(given); });
  } catch (const c10::Error& error) {
    if (is_out_of_memory(cause_of(error))) throw;
    throw Error("its backward pass failed: " + cause_of(error));
  }
  has_lost_gradient_ = is_asked && count_gradient_writes() == writes &&
                       std::ranges::none_of(found, &at::Tensor::defined);
  result.memory = device_.memory();
  result.time = device_.id().is_cpu()
                    ? PassTime{parts.compute_s}
                    : PassTime{parts.copy_in_s + parts.compute_s + parts.copy_out_s, parts};
  result.time.training = {.forward_s = forward_s};
  return result;
}

PassResult Trainer::timed_step(const c10::IValue& input,
                               const std::function<void(const c10::IValue&)>& look) {
  PassResult result = timed_pass(input, look);
  if (has_lost_gradient_) {
    throw Error(
        "it has no derivative, so no gradient gets through it; give it one, or freeze its weights "
        "and all those before it");
  }
  device_.reset_peak();
  result.time.training->optimizer_s = seconds_on(device_, [&] { update(); });
  const AllocatorBytes after = device_.memory();
  memory_.optimizer_peak_bytes = after.peak - after.allocated;
  result.memory.reserved = after.reserved;
  return result;
}

}  // namespace shardprof
