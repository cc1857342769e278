#include "orchestrator/plan/problem.hpp"

#include <numeric>

namespace shardprof {
namespace {

double in_buffer_bytes(const Problem& problem, int first) {
  const Buffers& copies = problem.buffers;
  return problem.cut_bytes[first - 1] * (first == 1 ? copies.in_of_first : copies.in);
}

double out_buffer_bytes(const Problem& problem, int last) {
  const Buffers& copies = problem.buffers;
  return problem.cut_bytes[last] * (last == problem.layers() ? copies.out_of_last : copies.out);
}

double compute_s(const Capacity& capacity, const LayerRange& layers) {
  StageTime time;
  for (int layer = layers.first; layer <= layers.last; ++layer) {
    time.add(capacity.layers[layer - 1].time_s, capacity.layers[layer - 1].queued);
  }
  return capacity.layers[layers.first - 1].copy_in_s + time.seconds() +
         capacity.layers[layers.last - 1].copy_out_s;
}

}  // namespace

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

StageMemory::StageMemory(const Problem& problem, const Capacity& capacity, int first)
    : problem_(problem), capacity_(capacity), first_(first), last_(first - 1) {}

void StageMemory::extend_to(int last) {
  while (last_ < last) {
    const LayerCost& layer = capacity_.layers[last_++];
    weights_.add(layer.weights_bytes, layer.shared_weights);
    const double pass_bytes = layer.peak_bytes + (last_ == first_ ? 0 : layer.input_bytes);
    largest_pass_bytes_ = std::max(largest_pass_bytes_, pass_bytes);
    largest_overhead_bytes_ = std::max(largest_overhead_bytes_, layer.overhead_bytes);
    if (last_ > first_) largest_gap_bytes_ = std::max(largest_gap_bytes_, layer.gap_bytes);
  }
}

double StageMemory::least_bytes() const {
  return capacity_.runtime_bytes + static_cast<double>(weights_.bytes()) + largest_pass_bytes_ +
         largest_overhead_bytes_ + largest_gap_bytes_ + in_buffer_bytes(problem_, first_);
}

double StageMemory::bytes() const { return least_bytes() + out_buffer_bytes(problem_, last_); }

double buffer_bytes(const Problem& problem, const LayerRange& layers) {
  return in_buffer_bytes(problem, layers.first) + out_buffer_bytes(problem, layers.last);
}

double link_s(const Capacity& capacity, double bytes) {
  return capacity.bytes_per_s > 0 ? capacity.latency_s + bytes / capacity.bytes_per_s : unlimited;
}

PipelineCost cost_of(const Problem& problem, const Stages& stages) {
  PipelineCost total;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const LayerRange& layers = stages[i].layers;
    const Capacity& capacity = problem.types[stages[i].type].capacity;
    StageMemory memory(problem, capacity, layers.first);
    memory.extend_to(layers.last);
    StageCost cost{.compute_s = compute_s(capacity, layers),
                   .memory_bytes = memory.bytes(),
                   .headroom_bytes = capacity.memory_bytes - memory.bytes()};
    if (i + 1 < stages.size()) {
      const double bytes = problem.cut_bytes[layers.last];
      cost.transfer_s = std::max(link_s(capacity, bytes),
                                 link_s(problem.types[stages[i + 1].type].capacity, bytes));
    }
    total.stages.push_back(cost);
    if (cost.time_s() > total.bottleneck_s()) total.slowest = i;
    total.latency_s += cost.compute_s + cost.transfer_s;
    total.fits = total.fits && cost.headroom_bytes > 0;
  }
  return total;
}

}  // namespace shardprof
