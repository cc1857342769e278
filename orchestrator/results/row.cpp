#include "orchestrator/results/row.hpp"

#include "orchestrator/base/stored.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {

std::optional<Growth> find_growth(std::vector<HeldBytes> held) {
  constexpr std::uint64_t compiling_passes = 2;
  constexpr std::size_t parts = 3;
  // The libraries' own bookkeeping grows by a kilobyte or so for the first few passes.
  constexpr double least_heap_bytes = 4096;
  constexpr std::size_t least_heap_steps = 5;
  std::erase_if(held, [](const HeldBytes& reading) { return reading.passes < compiling_passes; });
  if (held.size() <= parts) return std::nullopt;
  const std::size_t steps = held.size() - 1;
  const auto slope = [&](std::size_t from, std::size_t to, std::uint64_t HeldBytes::* bytes) {
    return (static_cast<double>(held[to].*bytes) - static_cast<double>(held[from].*bytes)) /
           std::max(1.0, static_cast<double>(held[to].passes - held[from].passes));
  };
  // A cache that is filled once grows in one part, and a leak in all, even if not in every pass.
  std::vector<double> slopes;
  bool tensors_grow = true;
  for (std::size_t part = 0; part < parts; ++part) {
    const std::size_t from = steps * part / parts;
    const std::size_t to = steps * (part + 1) / parts;
    slopes.push_back(slope(from, to, &HeldBytes::bytes));
    tensors_grow = tensors_grow && slope(from, to, &HeldBytes::tensor_bytes) > 0;
  }
  const bool is_steady =
      tensors_grow || (steps >= least_heap_steps && std::ranges::min(slopes) >= least_heap_bytes);
  return Growth{
      std::max(0.0, is_steady ? slope(0, steps, &HeldBytes::bytes) : summarise(slopes).p50),
      is_steady};
}

double Row::margin() const {
  return pool ? pool->margin : summarise(samples.in_stage_s()).margin();
}

void Insight::fill_from(const Insight& other) {
  if (!operators) operators = other.operators;
  if (tensors.empty()) tensors = other.tensors;
  if (!backward_s)
    std::tie(backward_s, saved_bytes) = std::tie(other.backward_s, other.saved_bytes);
}

std::optional<double> Insight::gflops_per_s(double pass_s) const {
  if (!operators || !operators->uncounted.empty() || pass_s <= 0) return std::nullopt;
  return static_cast<double>(operators->flops) / 1e9 / pass_s;
}

namespace {

std::vector<std::pair<const char*, double>> named_statistics(const Summary& summary) {
  return {{"mean", summary.mean},
          {"stddev", summary.stddev},
          {"min", summary.min},
          {"max", summary.max},
          {"p50", summary.p50},
          {"p90", summary.p90},
          {"p95", summary.p95},
          {"p99", summary.p99},
          {"ci_low", summary.median.low},
          {"ci_high", summary.median.high},
          {"ci_level", summary.median.level}};
}

}  // namespace

const Keys& timing_keys() {
  static const Keys all = [] {
    Keys keys = keys_of<Samples>();
    for (const auto& [key, value] : named_statistics({})) keys.emplace_back(key);
    return keys;
  }();
  return all;
}

Samples read_timing(const yaml::Node& node) {
  refuse_misspelt_keys(node, timing_keys());
  for (const auto& [key, unused] : named_statistics({})) {
    if (const yaml::Node* value = node.find_filled(key)) value->as_quantity();
  }
  Samples samples;
  Keys taken;
  for_each_field<Samples>([&](const auto& field) { stored::take(node, samples, field, taken); });
  return samples.empty() ? Samples{} : samples;
}

yaml::Node write_timing(const Samples& samples) {
  yaml::Node node = to_yaml(samples);
  for (const auto& [key, value] : named_statistics(summarise(samples.total_s))) {
    node.set(key, yaml::number(value));
  }
  return node;
}

namespace {

Row with_weights_of(Row row, std::uint64_t bytes) {
  const double change =
      static_cast<double>(bytes) - static_cast<double>(row.weights_bytes.value_or(bytes));
  row.weights_bytes = bytes;
  row.memory_mb = std::max(std::round(row.memory_mb * 1e6 + change), 0.0) / 1e6;
  MemoryFigures& memory = row.memory;
  for (auto* figure : {&memory.device_weights_bytes, &memory.device_peak_bytes,
                       &memory.device_packed_bytes, &memory.device_reserved_bytes}) {
    if (*figure) *figure = whole_bytes(std::max(static_cast<double>(**figure) + change, 0.0));
  }
  return row;
}

}  // namespace

Row with_model_weights(Row row, const ModelWeights& weights) {
  row.measured_weights_bytes = row.weights_bytes;
  row.unused_bytes = weights.unused_bytes;
  for (const auto& [name, bytes] : weights.shared) {
    if (row.shared_weights.contains(name)) row.shared_weights[name] = bytes;
  }
  return with_weights_of(std::move(row), weights.bytes);
}

Row as_measured(Row row) {
  const std::optional<std::uint64_t> bytes = std::exchange(row.measured_weights_bytes, {});
  row.unused_bytes = 0;
  return bytes ? with_weights_of(std::move(row), *bytes) : row;
}

}  // namespace shardprof
