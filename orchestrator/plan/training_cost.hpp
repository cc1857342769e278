// What training adds to the cost of a layer, and of a stage.
//
// A step has four parts: the passes, whose transfers overlap them; the exchange of tied weights'
// gradients; the replicas' ring all-reduce, which overlaps nothing; and the optimiser. A stage that
// recomputes keeps only each layer's input, and adds its forward time to its backward time.
//
// A stage's memory is its weights, gradients and state, the activations of the microbatches that it
// holds, and the peak of a pass or of the optimiser. An activation that two neighbouring layers
// save counts once. Each stage that holds a tied weight keeps its own state for it.
#pragma once

#include "orchestrator/plan/simulate.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {

/// Of one layer, whose time is that of both passes.
struct TrainingCost {
  // Shares of that time, so that whatever corrects it corrects these too:
  double forward_share = 0;
  double optimizer_share = 0;
  std::uint64_t gradient_bytes = 0;
  SharedWeights shared_gradients;
  double optimizer_bytes = 0;
  double master_bytes = 0;
  double optimizer_peak_bytes = 0;
  /// As on an accelerator, where the optimiser's peaks of all a stage's layers come at once.
  bool updates_together = false;
  // For each microbatch:
  double saved_bytes = 0;
  double saved_before_bytes = 0;  // of those, what the layer before saves too
  double recomputed_bytes = 0;    // in their place; 0 if it has no backward pass
  double saved_output_bytes = 0;

  /// `before` is null for the first layer.
  static TrainingCost of(const Row& row, const Row* before);
  bool operator==(const TrainingCost&) const = default;
};

/// Of consecutive layers.
class TrainingSum {
 public:
  /// `peak_bytes` is that of the layer's two passes.
  void add(const TrainingCost& layer, double time_s, double peak_bytes);

  // Shares of the layers' time:
  double forward_share() const { return share_of(forward_s_); }
  double recomputed_share() const { return share_of(recomputed_s_); }
  double optimizer_share() const { return share_of(optimizer_s_); }

  double gradient_bytes() const { return static_cast<double>(gradients_.bytes()); }
  double optimizer_bytes() const { return optimizer_bytes_; }
  double master_bytes() const { return master_bytes_; }
  /// That a microbatch leaves until its backward pass. `output_bytes` are those that are sent on.
  double saved_bytes(bool recomputes, double output_bytes) const;
  /// The most beside the weights and their state, with so many microbatches under way.
  double working_bytes(int held, bool recomputes, double output_bytes) const;

 private:
  double share_of(double seconds) const { return time_s_ > 0 ? seconds / time_s_ : 0; }

  bool is_empty_ = true;
  double time_s_ = 0;
  double forward_s_ = 0;
  double recomputed_s_ = 0;
  double optimizer_s_ = 0;
  DistinctWeights gradients_;
  std::map<std::string, int> holders_;  // of each tied weight
  double waiting_bytes_ = 0;            // gradients of tied weights, which wait for each other
  double optimizer_bytes_ = 0;
  double master_bytes_ = 0;
  double optimizer_peak_bytes_ = 0;
  double saved_bytes_ = 0;
  double saved_output_bytes_ = 0;
  double peak_bytes_ = 0;
  double recomputed_bytes_ = 0;
  double recomputed_peak_bytes_ = 0;
};

/// The durations of one stage's actions in a step.
struct StageWork {
  double forward_s = 0;
  double backward_s = 0;
  double reduce_s = 0;  // The all-reduce of its gradients with those of the other replicas.
  double optimizer_s = 0;
  double transfer_s = 0;
  double gradient_transfer_s = 0;
};

/// The hosts that add up the gradients of a tied weight, and how long that takes them.
struct Exchange {
  Holders hosts;
  double seconds = 0;
};

/// Simulates steps. It keeps the last list of actions, as a search tries many plans of one shape.
class StepSimulator {
 public:
  StepSimulator(Schedule schedule, int microbatches, int stages_per_host = 1)
      : shape_{schedule, microbatches, 0, stages_per_host} {}

  Simulation run(std::span<const StageWork> stages, const std::vector<Exchange>& exchanges);
  const std::vector<Action>& actions() const { return actions_; }

 private:
  StepShape shape_;
  std::vector<Holders> tied_;
  std::vector<Action> actions_;
  std::vector<double> seconds_;
};

}  // namespace shardprof
