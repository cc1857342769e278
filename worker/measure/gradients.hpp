// Backward passes, through LibTorch's autograd.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "worker/device/device.hpp"
#include "worker/runtimes/runtime.hpp"

namespace shardprof {

/// One for each tensor of a value, in order. It is undefined where there is none.
using Gradients = std::vector<at::Tensor>;

/// What autograd records of a forward pass.
class Graph {
 public:
  /// The pass is to take `value`, which this replaces with a copy that a layer may write to. So the
  /// original is not needed again.
  explicit Graph(c10::IValue& value);

  /// It keeps no output alive that the backward pass does not need.
  void end_at(const c10::IValue& output);
  bool has_backward() const { return std::ranges::any_of(roots_, &Root::is_wanted); }

  /// For timing: seeded values for the outputs that want a gradient.
  Gradients made_up_gradients() const;
  /// Adds to the weights' gradients, and returns those of the inputs. It can run only once.
  Gradients backward(const Gradients& of_outputs) const;
  /// The same, but the gradients of `weights` are only computed.
  void backward_without_adding(const Gradients& of_outputs,
                               const std::vector<at::Tensor>& weights) const;

 private:
  struct Root {
    torch::autograd::Edge edge;
    Shape sizes;
    at::TensorOptions options;

    bool is_wanted() const { return edge.is_valid(); }
  };

  /// With no `wanted`, it adds to the gradient of every leaf.
  void execute(const Gradients& of_outputs, const std::vector<torch::autograd::Edge>& wanted) const;

  std::vector<at::Tensor> leaves_;  // undefined for the inputs that want no gradient
  std::vector<Root> roots_;
};

struct BackwardResult {
  double seconds = 0;  // 0 if no output depends on anything that has a gradient
  /// Of the tensors that only the graph keeps alive: inputs and outputs too, but not weights.
  std::uint64_t saved_bytes = 0;
};

/// Runs a forward pass untimed, shows its output to `take_output`, and times the gradients of all
/// its floating-point outputs, from an idle device to an idle device.
BackwardResult backward_pass(Shard& shard, Device& device, const c10::IValue& input,
                             bool with_input_gradients,
                             const std::function<void(const c10::IValue&)>& take_output);

/// Of the step, from an idle device to an idle device.
double seconds_on(Device& device, const std::function<void()>& step);

}  // namespace shardprof
