#include "orchestrator/plan/scenario.hpp"

#include <fmt/format.h>
#include <future>

#include "common/error.hpp"
#include "orchestrator/base/machine.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/exporter.hpp"
#include "orchestrator/plan/reserve.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/corrections.hpp"
#include "orchestrator/results/results_file.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

/// `drift` is how much the machine's speed differed between groups of layers.
LayerCost cost_of_row(const Row& row, double input_bytes, double drift) {
  LayerCost cost{.time_s = row.in_stage_s(),
                 .copy_in_s = row.copy_in_s.value_or(0) + row.entry_s.value_or(0),
                 .copy_out_s = row.copy_out_s.value_or(0),
                 .queued = row.queued(),
                 .weights_bytes = row.memory.device_packed_bytes.value_or(
                     row.memory.device_weights_bytes.value_or(whole_bytes(row.memory_mb * 1e6))),
                 .shared_weights = row.shared_weights,
                 .unused_bytes = row.unused_bytes,
                 .peak_bytes = static_cast<double>(row.memory.peak_bytes.value_or(0)),
                 .input_bytes = input_bytes};
  if (row.overhead_bytes) {
    cost.overhead_bytes = static_cast<double>(*row.overhead_bytes);
    cost.gap_bytes = input_bytes;
    cost.weights_bytes += row.compiled_bytes.value_or(0);
  }
  if (row.memory.device_reserved_bytes) {
    // What the allocator takes for a pass is more than the tensors that are alive at one time.
    const double reserved = static_cast<double>(*row.memory.device_reserved_bytes) -
                            static_cast<double>(cost.weights_bytes) - input_bytes;
    cost.overhead_bytes = static_cast<double>(row.memory.device_library_bytes.value_or(0));
    if (row.training) {
      const auto optimizer = static_cast<double>(row.training->optimizer_peak_bytes);
      cost.overhead_bytes += std::max(reserved - std::max(cost.peak_bytes, optimizer), 0.0);
    } else {
      cost.peak_bytes = std::max(cost.peak_bytes, reserved);
    }
  }
  if (row.samples.in_stage_s().size() > 1)
    cost.noise_s = row.additive_s() * (row.margin() + drift / 2);
  cost.factors = row.factors;
  // Every copy of a row repeats the luck that the few measured layers had with their memory.
  if (row.same_as) {
    cost.factors.push_back({.error = row.pool ? row.pool->scatter / std::sqrt(row.pool->layers)
                                              : std::max(row.margin() / 2, target_error)});
  }
  cost.sharing = sharing_at(row.factors, {});
  cost.errors = errors_at(cost.factors, {});
  cost.variation = variation_of(row);
  return cost;
}

/// The row's own figures are of one token. What the allocator reserves beyond the tensors was
/// measured with the largest pass.
void add_curves(LayerCost& cost, const Row& row, const Results& results) {
  cost.curves = Curves::of(row, results);
  double largest_bytes = 0;
  for (const auto& [workload, pass] : cost.curves.points)
    largest_bytes = std::max(largest_bytes, pass.peak_bytes);
  cost.overhead_bytes += std::max(cost.peak_bytes - largest_bytes, 0.0);
  cost.prefill_variation = prefill_variation_of(row, results);
  if (row.batch_overhead_bytes == 0) return;
  const double batch_bytes =
      std::min(static_cast<double>(row.batch_overhead_bytes), cost.overhead_bytes);
  cost.overhead_bytes -= batch_bytes;
  double batch = 2;
  for (const WorkloadPoint& point : row.points)
    batch = std::max(batch, static_cast<double>(point.batch));
  for (auto& [workload, pass] : cost.curves.points)
    pass.peak_bytes += batch_bytes * static_cast<double>(workload.batch - 1) / (batch - 1);
}

/// Times with the trial's factors would not compare with those of rows that have none.
Results without_partial_trial(Results profile) {
  const auto is_untried = [](const auto& entry) { return entry.second.factors.empty(); };
  if (std::ranges::none_of(profile.layer_rows, is_untried)) return profile;
  for (auto& [range, row] : profile.layer_rows) row.factors.clear();
  return profile;
}

Capacity capacity_of(const ClusterType& type, const Results& profile,
                     std::vector<std::string>& warnings) {
  const Results results = as_in_stages(without_partial_trial(profile));
  const bool on_device = results.is_accelerated();
  Resources resources = type.resources;
  resources.fill_from(
      {(on_device ? results.system.accelerator_memory_bytes : results.system.memory_bytes)
           .quantity()});
  const auto runtime = on_device ? results.runtime.device_bytes : results.runtime.resident_bytes;
  const auto lacks_peak = [](const auto& entry) { return !entry.second.memory.peak_bytes; };
  if (!runtime || std::ranges::any_of(results.layer_rows, lacks_peak)) {
    warnings.push_back(type.results.string() +
                       " does not record the memory of the runtime or of a pass, so a stage's "
                       "memory is only a guess; profile it again for that");
  }
  const auto untried = std::ranges::count_if(
      profile.layer_rows, [](const auto& entry) { return entry.second.factors.empty(); });
  if (untried > 0 && untried < profile.layers) {
    warnings.push_back(fmt::format(
        "{} has no trial for {} of its layers, so no layer's time is corrected by it; profile all "
        "layers again with --trial",
        type.results.string(), untried));
  }
  Capacity capacity{.memory_bytes = resources.memory_bytes.value_or(unlimited),
                    .bytes_per_s = resources.bytes_per_s.value_or(unlimited),
                    .latency_s = resources.latency_s.value_or(0),
                    .runtime_bytes = static_cast<double>(runtime.value_or(0))};
  double& drift = capacity.drift;
  for (const Drift& one : find_drifts(results)) drift = std::max(drift, one.share());
  capacity.set_hand_over(type.hand_over.empty() ? results.runtime.hand_over : type.hand_over);
  for (const auto& [range, row] : results.range_rows) {
    if (range.size() == 1 || !row.is_finished()) continue;
    RangeCost& cost = capacity.ranges[range] = {.time_s = row.in_stage_s(),
                                                .variation = variation_of(row.samples)};
    if (!results.generation) continue;
    cost.curves = Curves::of(row, results);
    cost.prefill_variation = prefill_variation_of(row, results);
  }
  const std::vector<double> bytes = bytes_at_cuts(results);
  for (const auto& [range, row] : results.layer_rows) {
    capacity.layers.push_back(cost_of_row(row, bytes[range.first - 1], drift));
    if (results.generation) add_curves(capacity.layers.back(), row, results);
    if (results.training)
      capacity.layers.back().training = TrainingCost::of(row, results.layer_row(range.first - 1));
  }
  return capacity;
}

void add_gradients(Problem& problem, const Results& results) {
  problem.gradient_bytes = {0};
  std::map<std::string, TiedWeights> by_name;
  for (const auto& [range, row] : results.layer_rows) {
    const bool is_last = range.last == results.layers;
    problem.gradient_bytes.push_back(
        is_last ? 0 : static_cast<double>(row.training->gradient_out_bytes));
    for (const auto& [name, bytes] : row.training->shared_gradients) {
      by_name[name].layers.push_back(range.first);
      by_name[name].gradient_bytes = static_cast<double>(bytes);
    }
  }
  for (const auto& [name, own] : by_name) {
    auto tied = std::ranges::find(problem.tied, own.layers, &TiedWeights::layers);
    if (tied == problem.tied.end()) tied = problem.tied.insert(tied, {own.layers});
    tied->gradient_bytes += own.gradient_bytes;
    tied->names.push_back(name);
  }
}

void add_cuts(Problem& problem, const Results& results, const QueueDepths& queues) {
  problem.cut_bytes = bytes_at_cuts(results);
  if (results.generation) {
    problem.token_bytes = problem.cut_bytes;
    problem.prompt_bytes.resize(problem.cut_bytes.size());
    for (const auto& [range, row] : results.layer_rows) {
      if (!row.prompt_bytes_out) continue;
      problem.prompt_bytes.at(range.last) =
          static_cast<double>(*row.prompt_bytes_out) -
          problem.token_bytes.at(range.last) * results.generation->prompt;
    }
  }
  if (results.training) add_gradients(problem, results);
  // A stage computes on its input where that arrives, and the last sends nothing.
  const int in = std::max(1, queues.in);
  if (!results.under_llama_cpp())
    problem.buffers = {.in = in, .out = queues.out, .in_of_first = in, .out_of_last = 0};
}

void check_same_model(const ClusterType& first_type, const Results& first, const ClusterType& type,
                      const Results& results, std::vector<std::string>& warnings) {
  const auto describe = [&](const std::vector<Conflict>& conflicts) {
    return describe_conflicts(conflicts, first_type.results.string(), type.results.string());
  };
  if (const auto conflicts = find_layer_conflicts(first, results); !conflicts.empty()) {
    throw Error("the profiles are not of the same model, layers and batch size (" +
                describe(conflicts) + "); profile every type of host alike" +
                (first.batch_size != results.batch_size && !first.generation && !results.generation
                     ? fmt::format(", or give {} to choose among batch sizes",
                                   first.training ? "--global-batch" : "--max-latency")
                     : ""));
  }
  if (!are_known_alike(first, results)) {
    warnings.push_back("the profiles may be of different models: " +
                       describe({{"model name", first.model_name, results.model_name}}));
  }
}

/// For each layer that is too large for its hosts, a profile gets another's row, which has the
/// layer's shapes. Returns those layers, by profile.
std::vector<std::set<int>> borrow_rows(std::vector<Results>& profiles) {
  std::vector<std::set<int>> too_large;
  for (Results& profile : profiles) {
    std::set<int>& layers = too_large.emplace_back();
    for (const auto& [range, failure] : profile.failures) {
      if (!profile.is_too_large(range.first)) continue;
      const auto other = std::ranges::find_if(
          profiles, [&](const Results& one) { return one.layer_row(range.first) != nullptr; });
      if (other == profiles.end()) {
        throw Error(
            fmt::format("no plan fits: no host has measured {}, as {}; profile on a larger host",
                        to_string(range), failure.cause));
      }
      profile.layer_rows[range] = *other->layer_row(range.first);
      layers.insert(range.first);
    }
  }
  return too_large;
}

/// Our own workers hold only what the layers' files have.
void hold_measured_weights(Capacity& capacity, const Results& profile) {
  for (const auto& [range, row] : profile.layer_rows) {
    if (!row.measured_weights_bytes || !row.weights_bytes) continue;
    LayerCost& cost = capacity.layers[range.first - 1];
    const std::uint64_t both_bytes = cost.weights_bytes + *row.measured_weights_bytes;
    cost.weights_bytes = both_bytes - std::min(both_bytes, *row.weights_bytes);
    cost.unused_bytes = 0;
  }
}

/// Returns each type's results. Each file is read once, and a few are read at a time.
std::vector<Results> read_profiles(const Cluster& cluster) {
  const std::size_t at_once = std::min<std::size_t>(allowed_cpus().size(), 8);
  std::vector<Results> profiles;
  std::map<fs::path, std::size_t> firsts;
  std::map<std::size_t, std::future<Results>> reading;
  for (std::size_t next = 0; profiles.size() < cluster.size();) {
    for (; next < cluster.size() && reading.size() < at_once; ++next) {
      if (firsts.emplace(cluster[next].results, next).second)
        reading[next] = std::async(std::launch::async, read_results, cluster[next].results);
    }
    const std::size_t type = profiles.size();
    const std::size_t first = firsts.at(cluster[type].results);
    profiles.push_back(first < type ? profiles[first] : reading.extract(type).mapped().get());
  }
  return profiles;
}

// The consumers of plans run in Python, which takes more memory than a worker does.

double measure(const std::string& consumer) {
  static std::map<std::string, double> known;  // Each layout and batch size asks again.
  if (known.contains(consumer)) return known.at(consumer);
  const std::string output = run_python("shardprof_export.consumer_memory", {consumer});
  const std::optional<double> bytes = parse_number(output);
  if (!bytes) throw Error("Python printed '" + output + "'");
  return known[consumer] = *bytes;
}

/// One file stands for so many equal hosts, or for the machine that it is of. Several stand for one
/// host each.
Cluster cluster_of_files(const std::vector<std::string>& files, std::optional<int> stages) {
  if (files.size() == 1)
    return {{"host", files[0], {}, numbered_hosts("host", stages.value_or(1))}};
  Cluster cluster;
  for (const std::string& file : files) {
    std::string name = fs::path(file).stem().string();
    while (std::ranges::count(cluster, name, &ClusterType::name) > 0) {
      name += fmt::format("-{}", cluster.size());
    }
    cluster.push_back({name, file, {}, {name}});
  }
  return cluster;
}

/// The files go in order to the types that name none; a single one goes to all of those.
Cluster cluster_with_files(const std::string& path, const std::vector<std::string>& files,
                           const std::vector<AddedHosts>& added) {
  Cluster cluster = read_cluster(path);
  std::erase_if(cluster, [&, all = cluster](const ClusterType& type) {
    return type.hosts.empty() && std::ranges::count(all, type.name, &ClusterType::like) == 0 &&
           std::ranges::count(added, type.name, &AddedHosts::like) == 0;
  });
  const auto lacking = std::ranges::count_if(
      cluster, [](const ClusterType& type) { return type.results.empty() && type.like.empty(); });
  if (lacking != std::ssize(files) && (lacking == 0 || files.size() != 1)) {
    throw Error(fmt::format(
        "{} has {} without `results`, and the command line has {}; give each type its results",
        path, counted(lacking, "type"), counted(std::ssize(files), "results file")));
  }
  std::size_t next = 0;
  for (ClusterType& type : cluster) {
    if (!type.results.empty()) continue;
    type.results = type.like.empty()
                       ? fs::path(files[next++ % files.size()])
                       : std::ranges::find(cluster, type.like, &ClusterType::name)->results;
  }
  return cluster;
}

/// By the start of each results file, as reading those of that many layers takes seconds.
void refuse_if_too_large(const Cluster& cluster) {
  std::vector<const ClusterType*> kinds;
  std::size_t on_gpus = 0;
  std::map<fs::path, Results> starts;
  for (const ClusterType& type : cluster) {
    const auto is_alike = [&](const ClusterType* other) {
      return other->results == type.results && other->resources == type.resources;
    };
    if (!starts.contains(type.results)) starts[type.results] = read_results_start(type.results);
    const Results& start = starts.at(type.results);
    if (start.layers == 0) return;
    if (std::ranges::any_of(kinds, is_alike)) continue;
    kinds.push_back(&type);
    on_gpus += start.is_accelerated() ? 1 : 0;
    check_plan_size(start.layers, kinds.size(), on_gpus);
  }
}

Scenario read_sources(const PlanRequest& request, std::vector<std::string>& warnings) {
  if (!request.has_results()) return request.other_source(request.queues, warnings);
  Cluster cluster = !request.saved_hosts.empty() ? request.saved_hosts
                    : request.cluster.empty()
                        ? cluster_of_files(request.results, request.stages)
                        : cluster_with_files(request.cluster, request.results, request.added);
  for (const auto& [flag, field] : {std::pair{"--memory", &Resources::memory_bytes},
                                    {"--bandwidth", &Resources::bytes_per_s},
                                    {"--latency", &Resources::latency_s},
                                    {"--runtime-memory", &Resources::runtime_bytes}}) {
    const auto has_its_own = [&](const ClusterType& type) {
      return (type.resources.*field).has_value();
    };
    if (request.resources.*field && request.saved_hosts.empty() &&
        std::ranges::all_of(cluster, has_its_own)) {
      warnings.push_back(
          fmt::format("{} has no effect, as every type in {} has its own", flag, request.cluster));
    }
  }
  for (const AddedHosts& added : request.added) add_hosts(cluster, added);
  std::erase_if(cluster, [](const ClusterType& type) { return type.hosts.empty(); });
  for (ClusterType& type : cluster) type.resources.fill_from(request.resources);
  const auto states_memory = [](const ClusterType& type) { return type.resources.states_memory(); };
  if (request.reserve_bytes && std::ranges::all_of(cluster, states_memory)) {
    throw UsageError(
        "--reserve is for memory that was detected, but every host's is stated; state less");
  }
  // A consumer may allow far fewer cuts than there are layers.
  if (request.cuts_for.empty()) refuse_if_too_large(cluster);
  std::vector<Results> profiles = read_profiles(cluster);
  std::shared_ptr<const std::vector<Results>> with_shares;
  const auto has_devices = [](const ClusterType& type) { return type.resources.devices > 1; };
  if (request.tensor_parallel > 1 || std::ranges::any_of(cluster, has_devices) ||
      (request.training.replicas > 1 && profiles[0].generation) ||
      std::ranges::any_of(profiles, [](const Results& one) { return !one.shares.empty(); }))
    with_shares = std::make_shared<const std::vector<Results>>(profiles);
  Scenario scenario = scenario_of(cluster, std::move(profiles), request, warnings);
  scenario.with_shares = std::move(with_shares);
  return scenario;
}

}  // namespace

// The results must be whole, and of one model and batch size. A type that states no memory has that
// of the machine or accelerator that was profiled.
Scenario scenario_of(const Cluster& cluster, std::vector<Results> profiles,
                     const PlanRequest& request, std::vector<std::string>& warnings) {
  const Reserve reserve{request.reserve_bytes, request.cuts_for};
  Scenario scenario{.cluster = cluster};
  scenario.profiles = std::move(profiles);
  for (Results& profile : scenario.profiles) profile.shares.clear();
  const std::vector<std::set<int>> too_large = borrow_rows(scenario.profiles);
  for (const ClusterType& type : cluster) {
    const std::size_t index = scenario.problem.types.size();
    const Results& results = scenario.profiles[index];
    check_whole(results, type.results);
    std::ranges::copy(results.unused_keys, std::back_inserter(warnings));
    scenario.profile_files.push_back(fs::absolute(type.results).lexically_normal());
    check_same_model(cluster[0], scenario.profiles[0], type, results, warnings);
    scenario.problem.types.push_back(
        {type.name, type.hosts, yaml::in_file(type.results.string(), [&] {
           return capacity_of(type, results, warnings);
         })});
    reserve.keep_in(scenario.problem.types[index].capacity, !type.resources.states_memory(),
                    results);
    for (const int layer : too_large[index])
      scenario.problem.types[index].capacity.layers[layer - 1].overhead_bytes = unlimited;
    if (scenario.structure.empty()) scenario.structure = results.structure;
  }
  const Results& first = scenario.profiles.at(0);
  scenario.model_name = first.model_name;
  scenario.batch_size = first.batch_size;
  for (const auto& [range, row] : first.layer_rows) scenario.names.push_back(row.name);
  scenario.has_bare_layers = first.layer_row(1)->is_bare() && scenario.names[0].empty();
  add_cuts(scenario.problem, first, request.queues);
  if (request.will_run) scenario.as_profiled = scenario.problem;
  for (std::size_t type = 0; type < scenario.as_profiled.types.size(); ++type)
    hold_measured_weights(scenario.as_profiled.types[type].capacity, scenario.profiles[type]);
  for (const ClusterType& type : cluster) {
    double& bytes = scenario.problem.types[scenario.states_runtime.size()].capacity.runtime_bytes;
    bytes = type.resources.runtime_bytes.value_or(bytes);
    scenario.states_runtime.push_back(type.resources.runtime_bytes.has_value());
  }
  return scenario;
}

Problem problem_on_one_host(const Results& results) {
  std::vector<std::string> warnings;
  Problem problem{{{"host", {"host"}, capacity_of({}, results, warnings)}}};
  add_cuts(problem, results, {});
  return problem;
}

Scenario read_scenario(const PlanRequest& request) {
  std::vector<std::string> warnings;
  Scenario scenario = read_sources(request, warnings);
  scenario.warnings = std::move(warnings);
  if (scenario.is_of_stand_in() && (request.limits.are_on_tokens() || request.limits.latency_s)) {
    throw UsageError(fmt::format(
        "the kernels for {} were not run, so the model's speed is not known; leave out the limits "
        "on time",
        scenario.profiles[0].settings.quantisation.text()));
  }
  Problem& problem = scenario.problem;
  problem.is_one_machine = request.is_one_machine;
  // With one results file it counts the hosts that there are, to which others may be added.
  const bool counts_hosts = request.cluster.empty() && request.results.size() == 1;
  if (request.stages && (request.added.empty() || !counts_hosts))
    problem.most_stages = *request.stages;
  return scenario;
}

std::string allow_for_python(Scenario& scenario) {
  std::vector<Capacity*> hosts;
  for (std::size_t type = 0; type < scenario.profiles.size(); ++type) {
    Capacity& capacity = scenario.problem.types[type].capacity;
    // On a GPU, Python's context is the same as a worker's.
    if (scenario.profiles[type].is_accelerated() || scenario.states_runtime[type]) continue;
    if (capacity.memory_bytes != unlimited) hosts.push_back(&capacity);
  }
  if (scenario.consumer.empty() || hosts.empty()) return "";
  try {
    const double bytes = measure(scenario.consumer);
    for (Capacity* host : hosts) host->runtime_bytes = std::max(host->runtime_bytes, bytes);
    return fmt::format(
        "each stage is allowed {} for Python and its libraries, as measured on this machine; "
        "plan's --runtime-memory sets another figure",
        format_bytes(bytes));
  } catch (const Error& error) {
    throw Error(
        fmt::format("each stage needs memory for Python, which cannot be measured here ({}); give "
                    "it with --runtime-memory, such as 500MB",
                    error.what()));
  }
}

}  // namespace shardprof
