#include "orchestrator/plan/cost_model.hpp"

#include <numeric>

namespace shardprof {

std::vector<int> Problem::cuts() const {
  std::vector<int> all(ends.empty() ? cut_bytes.size() : 1);
  std::iota(all.begin(), all.end(), 0);
  all.insert(all.end(), ends.begin(), ends.end());
  return all;
}

int Problem::usable_hosts() const {
  std::size_t hosts = 0;
  for (const HostType& type : types) hosts += type.hosts.size();
  return static_cast<int>(std::min<std::size_t>(hosts, most_stages));
}

StageModel::StageModel(const Problem& problem, const Capacity& capacity, const LayerRange& layers)
    : problem_(problem), capacity_(capacity), first_(layers.first), last_(layers.first - 1) {
  extend_to(layers.last);
}

void StageModel::add(const LayerCost& layer) {
  time_.add(layer.time_s, layer.queued);
  weights_.add(layer.weights_bytes, layer.shared_weights);
  largest_pass_bytes_ = std::max(largest_pass_bytes_, layer.peak_bytes);
  largest_overhead_bytes_ = std::max(largest_overhead_bytes_, layer.overhead_bytes);
  cache_bytes_ += layer.cache_bytes;
}

void StageModel::add_input_of(const LayerCost& layer) {
  largest_pass_bytes_ = std::max(largest_pass_bytes_, layer.peak_bytes + layer.input_bytes);
  largest_gap_bytes_ = std::max(largest_gap_bytes_, layer.gap_bytes);
}

void StageModel::extend_to(int last) {
  while (last_ < last) {
    const LayerCost& layer = capacity_.layers[last_++];
    add(layer);
    if (last_ > first_) add_input_of(layer);
  }
}

void StageModel::extend_back_to(int first) {
  for (; first_ > first; --first_) {
    add_input_of(capacity_.layers[first_ - 1]);
    add(capacity_.layers[first_ - 2]);
  }
}

bool StageModel::is_additive(const Capacity& capacity) {
  return std::ranges::none_of(capacity.layers,
                              [](const LayerCost& layer) { return layer.queued.has_value(); });
}

double StageModel::least_bytes() const {
  return capacity_.runtime_bytes + static_cast<double>(weights_.bytes()) + cache_bytes_ +
         largest_pass_bytes_ + largest_overhead_bytes_ + largest_gap_bytes_ + in_buffer_bytes();
}

double StageModel::slot_bytes(int cut) const {
  return (problem_.slot_bytes.empty() ? problem_.cut_bytes : problem_.slot_bytes)[cut];
}

double StageModel::transfer_s(double bytes) const {
  if (capacity_.bytes_per_s <= 0) return unlimited;
  return capacity_.latency_s + bytes / capacity_.bytes_per_s;
}

double StageModel::relay_s(int cut) const {
  if (!problem_.is_relayed || cut == 0) return 0;
  return transfer_s(cut < problem_.layers() ? problem_.cut_bytes[cut]
                                            : problem_.return_bytes.value_or(0));
}

double StageModel::in_buffer_bytes() const {
  const Buffers& copies = problem_.buffers;
  return slot_bytes(first_ - 1) * (first_ == 1 ? copies.in_of_first : copies.in);
}

double StageModel::out_buffer_bytes() const {
  const Buffers& copies = problem_.buffers;
  return slot_bytes(last_) * (last_ == problem_.layers() ? copies.out_of_last : copies.out);
}

StageModel model_of(const Problem& problem, const Stage& stage) {
  return {problem, problem.types[stage.type].capacity, stage.layers};
}

PipelineCost cost_of(const Problem& problem, const Stages& stages) {
  PipelineCost total;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const StageModel stage = model_of(problem, stages[i]);
    StageCost cost{
        .compute_s = stage.compute_s(),
        .memory_bytes = stage.bytes(),
        .headroom_bytes = problem.types[stages[i].type].capacity.memory_bytes - stage.bytes(),
        .cache_bytes = stage.cache_bytes()};
    if (problem.is_relayed) {
      cost.compute_s = stage.layers_s();
      cost.transfer_s = stage.copy_in_s() + stage.copy_out_s();
    } else if (i + 1 < stages.size()) {
      cost.transfer_s = std::max(stage.send_s(), model_of(problem, stages[i + 1]).receive_s());
    } else if (i > 0) {
      cost.transfer_s = std::max(stage.return_s(), model_of(problem, stages[0]).return_s());
    }
    total.stages.push_back(cost);
    if (cost.time_s() > total.bottleneck_s()) total.slowest = i;
    total.latency_s += cost.compute_s + cost.transfer_s;
    total.fits = total.fits && cost.headroom_bytes > 0;
  }
  return total;
}

double Timing::seconds(const Stages& stages) const {
  double round_s = 0;
  for (const Stage& stage : stages) {
    for (const auto part : {&StageModel::compute_s, &StageModel::receive_s, &StageModel::send_s}) {
      double total_s = 0;
      for (const auto& [problem, count] : passes)
        total_s += count * (model_of(*problem, stage).*part)();
      round_s = std::max(round_s, total_s);
    }
  }
  return combine(cost_of(*passes.at(0).first, stages).latency_s, round_s);
}

}  // namespace shardprof
