// A shard in training: its passes, its loss and its optimiser. A profile and the stages of a
// pipeline use the same, so that the one predicts the other.
#pragma once

#include "worker/measure/gradients.hpp"
#include "worker/measure/passes.hpp"

namespace shardprof {

class Trainer {
 public:
  /// The shard is of those files, and on the device. With `has_loss` it ends the model. With no
  /// optimiser, gradients only add up.
  Trainer(Shard& shard, Device& device, const std::vector<msg::LayerFile>& files, bool has_loss,
          std::optional<Optimizer> optimizer);

  /// A microbatch between its two passes.
  struct Held {
    std::int64_t number = 0;
    c10::IValue output;  // or the loss, on the device
    std::optional<Graph> graph;
    /// In place of the graph: each layer's input, or None for one with no backward pass.
    std::vector<c10::IValue> inputs;
  };

  // These take values on the device. Dropout's masks and the labels follow from a microbatch's
  // number alone, so any partition of the model computes the same.

  Held forward(c10::IValue input, std::int64_t number, bool recomputes);
  Gradients backward(Held held, Gradients of_outputs);
  /// That of the loss, if a step is the mean of so many microbatches.
  Gradients loss_gradient(int microbatches) const;
  /// Changes the weights, and sets their gradients to zero.
  void update();
  void clear_gradients();

  /// Forward and backward, from the input on the CPU to the output on the CPU, with made-up
  /// gradients. Its time leaves out `look`, which is shown the output in between.
  PassResult timed_pass(const c10::IValue& input,
                        const std::function<void(const c10::IValue&)>& look = {});
  /// The same, and then the optimiser's step. Throws if no gradient gets through the shard.
  PassResult timed_step(const c10::IValue& input,
                        const std::function<void(const c10::IValue&)>& look);

  /// The figures of passes are those of the last `timed_step`.
  const TrainingMemory& memory() const { return memory_; }
  std::uint64_t saved_bytes() const { return saved_bytes_; }
  const std::vector<TrainedWeight>& weights() const { return weights_; }

 private:
  /// What the optimiser keeps for a weight. Each is undefined where it has no need of it.
  struct State {
    at::Tensor master;  // in float32, of a weight with fewer bits
    at::Tensor mean;
    at::Tensor mean_square;
  };

  c10::IValue run(std::size_t first, std::size_t end, c10::IValue value, std::int64_t number);
  c10::IValue with_loss(c10::IValue output, std::size_t end, std::int64_t number) const;
  void update(const at::Tensor& weight, const State& state) const;
  void update_together() const;
  void update_by_shard() const;
  std::int64_t count_gradient_writes() const;

  Shard& shard_;
  Device& device_;
  int first_layer_;
  std::size_t layers_;
  bool has_loss_;
  std::optional<Optimizer> optimizer_;
  std::vector<TrainedWeight> weights_;
  std::vector<State> states_;
  int updates_ = 0;
  TrainingMemory memory_;
  std::uint64_t saved_bytes_ = 0;
  bool has_lost_gradient_ = false;  // in the last timed pass
};

}  // namespace shardprof
