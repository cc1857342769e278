#include "orchestrator/plan/cost_model.hpp"

#include <array>
#include <fmt/format.h>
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

std::string partition_text(const Stages& stages) {
  return join(stages, ",", [](const Stage& stage) {
    return fmt::format("{},{}", stage.layers.first, stage.layers.last);
  });
}

void Capacity::set_hand_over(const std::vector<HandOver>& costs) {
  sending_s = receiving_s = {};
  for (const HandOver& cost : costs) {
    sending_s[static_cast<double>(cost.bytes)] = cost.send_s;
    receiving_s[static_cast<double>(cost.bytes)] = cost.receive_s;
  }
}

StageModel::StageModel(const Problem& problem, const Capacity& capacity, const LayerRange& layers,
                       Block block, std::optional<double> busy)
    : problem_(problem),
      capacity_(capacity),
      first_(layers.first),
      last_(layers.first - 1),
      block_(block),
      busy_(problem.is_one_machine
                ? std::min<double>(busy.value_or(problem.usable_hosts()), problem.most_at_once)
                : 1) {
  extend_to(layers.last);
}

double StageModel::layers_s() const {
  const auto measured = capacity_.ranges.find({first_, last_});
  if (measured == capacity_.ranges.end()) return summed_s();
  const RangeCost& range = measured->second;
  if (plain_s_ == 0) return range.time_s;
  if (!block_ || range.swings.empty()) return range.time_s * scaled_s_ / plain_s_;
  return range.time_s * shared_s_ / plain_s_ * range.swings[*block_ % range.swings.size()];
}

double StageModel::cost_at(const Line& by_bytes, int cut) const {
  if (by_bytes.empty() || cut == 0 || cut == problem_.layers()) return 0;
  return along(by_bytes, problem_.cut_bytes[cut]);
}

void StageModel::add(const LayerCost& layer) {
  double factor = busy_ > 1 && !layer.sharing.empty() ? along(layer.sharing, busy_) : 1;
  shared_s_ += factor * layer.time_s;
  if (block_ && !layer.swings.empty()) factor *= layer.swings[*block_ % layer.swings.size()];
  std::optional<QueuedTime> queued = layer.queued;
  if (queued) queued = {factor * queued->launch_s, factor * queued->device_s};
  time_.add(factor * layer.time_s, queued);
  plain_s_ += layer.time_s;
  scaled_s_ += factor * layer.time_s;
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

std::vector<StageModel> models_of(const Problem& problem, const Stages& stages, Block block) {
  std::vector<StageModel> models;
  double all_s = 0;
  double slowest_s = 0;
  for (const auto& [type, host, layers] : stages) {
    const StageModel& model =
        models.emplace_back(problem, problem.types[type].capacity, layers, block, stages.size());
    all_s += model.compute_s();
    slowest_s = std::max(slowest_s, model.compute_s());
  }
  if (!problem.is_one_machine || slowest_s == 0) return models;
  std::vector<StageModel> overlapping;
  for (const auto& [type, host, layers] : stages) {
    const double others = (all_s - models[overlapping.size()].compute_s()) / slowest_s;
    overlapping.emplace_back(problem, problem.types[type].capacity, layers, block, 1 + others);
  }
  return overlapping;
}

PipelineCost cost_of(const Problem& problem, const Stages& stages, Block block) {
  const std::vector<StageModel> models = models_of(problem, stages, block);
  PipelineCost total;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const StageModel& stage = models[i];
    StageCost cost{
        .compute_s = stage.compute_s(),
        .hand_over_s = stage.hand_over_s(),
        .memory_bytes = stage.bytes(),
        .headroom_bytes = problem.types[stages[i].type].capacity.memory_bytes - stage.bytes(),
        .cache_bytes = stage.cache_bytes()};
    if (problem.is_relayed) {
      cost.compute_s = stage.layers_s();
      cost.transfer_s = stage.copy_in_s() + stage.copy_out_s();
    } else if (i + 1 < stages.size()) {
      cost.transfer_s = std::max(stage.send_s(), models[i + 1].receive_s());
    } else if (i > 0) {
      cost.transfer_s = std::max(stage.return_s(), models[0].return_s());
    }
    total.stages.push_back(cost);
    if (cost.time_s() > total.bottleneck_s()) total.slowest = i;
    total.latency_s += cost.compute_s + cost.transfer_s;
    total.fits = total.fits && cost.headroom_bytes > 0;
  }
  return total;
}

double Timing::seconds(const Stages& stages, Block block) const {
  std::vector<std::array<double, 3>> rounds_s(stages.size());
  for (const auto& [problem, count] : passes) {
    auto own = rounds_s.begin();
    for (const StageModel& model : models_of(*problem, stages, block)) {
      auto& [compute_s, receive_s, send_s] = *own++;
      compute_s += count * model.compute_s();
      receive_s += count * model.receive_s();
      send_s += count * model.send_s();
    }
  }
  double round_s = 0;
  for (const auto& own : rounds_s) round_s = std::max(round_s, std::ranges::max(own));
  return combine(cost_of(*passes.at(0).first, stages, block).latency_s, round_s);
}

Timing latency_of(const Problem& problem) {
  return {{{&problem, 1}}, [](double latency, double /*round*/) { return latency; }};
}

Timing bottleneck_of(const Problem& problem) {
  return {{{&problem, 1}}, [](double /*latency*/, double round) { return round; }};
}

}  // namespace shardprof
