#include "orchestrator/scenario/from_results.hpp"

#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"
#include "orchestrator/results/whole_profile.hpp"

namespace shardprof {
namespace {

std::optional<double> recorded_bytes(const yaml::Node& section, std::string_view key) {
  const yaml::Node* node = section.find(key);
  return node != nullptr ? std::optional(node->as_quantity()) : std::nullopt;
}

/// `drift` is how much the machine's speed differed between groups of layers.
LayerCost cost_of_row(const Row& row, double input_bytes, double drift) {
  LayerCost cost{.time_s = row.in_stage_s(),
                 .copy_in_s = row.copy_in_s.value_or(0),
                 .copy_out_s = row.copy_out_s.value_or(0),
                 .queued = row.queued(),
                 .weights_bytes = row.device_packed_bytes.value_or(
                     row.device_weights_bytes.value_or(whole_bytes(row.memory_mb * 1e6))),
                 .shared_weights = row.shared_weights,
                 .peak_bytes = static_cast<double>(row.peak_bytes.value_or(0)),
                 .input_bytes = input_bytes};
  if (row.overhead_bytes) {
    cost.overhead_bytes = static_cast<double>(*row.overhead_bytes);
    cost.gap_bytes = input_bytes;
  }
  if (row.device_reserved_bytes) {
    // What the allocator takes for a pass is more than the tensors that are alive at one time.
    cost.peak_bytes =
        std::max(cost.peak_bytes, static_cast<double>(*row.device_reserved_bytes) -
                                      static_cast<double>(cost.weights_bytes) - input_bytes);
    cost.overhead_bytes = static_cast<double>(row.device_library_bytes.value_or(0));
  }
  if (const std::vector<double>& samples = row.samples.in_stage_s(); samples.size() > 1) {
    cost.noise_s = row.additive_s() * (summarise(samples).margin() + drift / 2);
  }
  return cost;
}

Capacity capacity_of(const ClusterType& type, const Results& results,
                     std::vector<std::string>& warnings) {
  const bool on_device = results.is_accelerated();
  Resources resources = type.resources;
  resources.fill_from(
      {recorded_bytes(results.system, on_device ? "accelerator_memory_bytes" : "memory_bytes")});
  const auto runtime =
      recorded_bytes(results.runtime, on_device ? "device_bytes" : "resident_bytes");
  if (!runtime || !results.layer_row(1)->peak_bytes) {
    warnings.push_back(type.results.string() +
                       " does not record the memory of the runtime or of a pass, so a stage's "
                       "memory is only a guess; profile it again for that");
  }
  Capacity capacity{.memory_bytes = resources.memory_bytes.value_or(unlimited),
                    .bytes_per_s = resources.bytes_per_s.value_or(unlimited),
                    .latency_s = resources.latency_s.value_or(0),
                    .runtime_bytes = runtime.value_or(0)};
  double drift = 0;
  for (const Drift& one : find_drifts(results)) drift = std::max(drift, one.share());
  const std::vector<double> bytes = bytes_at_cuts(results);
  for (const auto& [range, row] : results.layer_rows) {
    capacity.layers.push_back(cost_of_row(row, bytes[range.first - 1], drift));
  }
  return capacity;
}

/// Weights may differ, as they change no cost.
void check_same_model(const ClusterType& first_type, const Results& first, const ClusterType& type,
                      const Results& results, std::vector<std::string>& warnings) {
  const auto describe = [&](const std::vector<Conflict>& conflicts) {
    return describe_conflicts(conflicts, first_type.results.string(), type.results.string());
  };
  if (const auto conflicts = find_layer_conflicts(first, results); !conflicts.empty()) {
    throw Error("the profiles are not of the same layers and batch size (" + describe(conflicts) +
                "); profile every type of host alike");
  }
  if (first.model_name != results.model_name) {
    warnings.push_back("the profiles may be of different models: " +
                       describe({{"model name", first.model_name, results.model_name}}));
  }
}

}  // namespace

Scenario scenario_from_results(const Cluster& cluster, const QueueDepths& queues,
                               std::vector<std::string>& warnings) {
  Scenario scenario;
  for (const ClusterType& type : cluster) {
    const Results& results = scenario.profiles.emplace_back(read_whole_profile(type.results));
    scenario.profile_files.push_back(fs::absolute(type.results).lexically_normal());
    check_same_model(cluster[0], scenario.profiles[0], type, results, warnings);
    scenario.problem.types.push_back(
        {type.name, type.hosts, yaml::in_file(type.results.string(), [&] {
           return capacity_of(type, results, warnings);
         })});
    if (scenario.structure.empty()) scenario.structure = results.structure;
  }
  const Results& first = scenario.profiles.at(0);
  scenario.model_name = first.model_name;
  scenario.batch_size = first.batch_size;
  for (const auto& [range, row] : first.layer_rows) scenario.names.push_back(row.name);
  scenario.has_pipeedge_layers = first.layer_row(1)->from_pipeedge() && scenario.names[0].empty();
  scenario.problem.cut_bytes = bytes_at_cuts(first);
  // A stage computes on its input where that arrives, and the last sends nothing.
  const int in = std::max(1, queues.in);
  scenario.problem.buffers = {.in = in, .out = queues.out, .in_of_first = in, .out_of_last = 0};
  scenario.as_profiled = scenario.problem;
  for (const ClusterType& type : cluster) {
    double& bytes = scenario.problem.types[scenario.states_runtime.size()].capacity.runtime_bytes;
    bytes = type.resources.runtime_bytes.value_or(bytes);
    scenario.states_runtime.push_back(type.resources.runtime_bytes.has_value());
  }
  return scenario;
}

}  // namespace shardprof
