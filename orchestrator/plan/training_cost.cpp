#include "orchestrator/plan/training_cost.hpp"

namespace shardprof {

TrainingCost TrainingCost::of(const Row& row, const Row* before) {
  const TrainingMemory& memory = row.training.value();
  const double forward_s = row.forward_s.value_or(0);
  const double both_s = forward_s + row.insight.backward_s.value_or(0);
  const auto bytes = [](std::uint64_t count) { return static_cast<double>(count); };
  TrainingCost cost{.forward_share = both_s > 0 ? forward_s / both_s : 0,
                    .optimizer_share = both_s > 0 ? row.optimizer_s.value_or(0) / both_s : 0,
                    .gradient_bytes = memory.gradient_bytes,
                    .shared_gradients = memory.shared_gradients,
                    .optimizer_bytes = bytes(memory.optimizer_bytes),
                    .master_bytes = bytes(memory.master_bytes),
                    .optimizer_peak_bytes = bytes(memory.optimizer_peak_bytes),
                    .updates_together = row.memory.device_weights_bytes.has_value(),
                    .saved_bytes = bytes(row.insight.saved_bytes.value_or(0)),
                    .recomputed_bytes = bytes(memory.recomputed_bytes)};
  for (const std::uint64_t saved : memory.saved_outputs) cost.saved_output_bytes += bytes(saved);
  if (before == nullptr) return cost;
  const std::vector<std::uint64_t>& given = before->training.value().saved_outputs;
  for (std::size_t i = 0; i < std::min(given.size(), memory.saved_inputs.size()); ++i)
    cost.saved_before_bytes += bytes(std::min(given[i], memory.saved_inputs[i]));
  cost.saved_before_bytes = std::min(cost.saved_before_bytes, cost.saved_bytes);
  return cost;
}

void TrainingSum::add(const TrainingCost& layer, double time_s, double peak_bytes) {
  const double before = gradient_bytes();
  gradients_.add(layer.gradient_bytes, layer.shared_gradients);
  const double own = layer.gradient_bytes > 0
                         ? (gradient_bytes() - before) / static_cast<double>(layer.gradient_bytes)
                         : 0;
  for (const auto& [name, bytes] : layer.shared_gradients) {
    if (++holders_[name] == 2) waiting_bytes_ += static_cast<double>(bytes);
  }
  time_s_ += time_s;
  forward_s_ += layer.forward_share * time_s;
  if (layer.recomputed_bytes > 0) recomputed_s_ += layer.forward_share * time_s;
  optimizer_s_ += own * layer.optimizer_share * time_s;
  optimizer_bytes_ += own * layer.optimizer_bytes;
  master_bytes_ += own * layer.master_bytes;
  optimizer_peak_bytes_ = layer.updates_together
                              ? optimizer_peak_bytes_ + own * layer.optimizer_peak_bytes
                              : std::max(optimizer_peak_bytes_, layer.optimizer_peak_bytes);

  if (!std::exchange(is_empty_, false)) saved_bytes_ -= layer.saved_before_bytes;
  peak_bytes_ = std::max(peak_bytes_, saved_bytes_ + peak_bytes);
  saved_bytes_ += layer.saved_bytes;
  saved_output_bytes_ = layer.saved_output_bytes;
  recomputed_bytes_ += layer.recomputed_bytes;
  recomputed_peak_bytes_ = std::max(recomputed_peak_bytes_, recomputed_bytes_ + peak_bytes);
}

double TrainingSum::saved_bytes(bool recomputes, double output_bytes) const {
  return recomputes ? recomputed_bytes_ + output_bytes
                    : saved_bytes_ + std::max(output_bytes - saved_output_bytes_, 0.0);
}

double TrainingSum::working_bytes(int held, bool recomputes, double output_bytes) const {
  const double each = saved_bytes(recomputes, output_bytes);
  const double at_work = recomputes ? recomputed_peak_bytes_ : peak_bytes_ + waiting_bytes_;
  // The optimiser needs whole blocks, which the scattered room of freed activations does not give.
  return (held - 1) * each + std::max(at_work, each + optimizer_peak_bytes_);
}

Simulation StepSimulator::run(std::span<const StageWork> stages,
                              const std::vector<Exchange>& exchanges) {
  if (std::ssize(stages) != shape_.stages() ||
      !std::ranges::equal(exchanges, tied_, {}, &Exchange::hosts)) {
    shape_.hosts = static_cast<int>(stages.size()) / shape_.stages_per_host;
    tied_.clear();
    for (const Exchange& exchange : exchanges) tied_.push_back(exchange.hosts);
    actions_ = step_actions(shape_, tied_);
    seconds_.resize(actions_.size());
  }
  std::ranges::transform(actions_, seconds_.begin(), [&](const Action& action) {
    const StageWork& work = stages[action.stage];
    switch (action.kind) {
      case Action::Kind::forward:
        return work.forward_s;
      case Action::Kind::backward:
        return work.backward_s;
      case Action::Kind::transfer:
        return work.transfer_s;
      case Action::Kind::gradient_transfer:
        return work.gradient_transfer_s;
      case Action::Kind::exchange:
        return exchanges[action.item].seconds;
      case Action::Kind::all_reduce:
        return work.reduce_s;
      case Action::Kind::optimizer:
        return work.optimizer_s;
      case Action::Kind::wait:
        break;
    }
    return 0.0;
  });
  return simulate(actions_, seconds_);
}

}  // namespace shardprof
