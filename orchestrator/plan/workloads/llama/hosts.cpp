#include "orchestrator/plan/workloads/llama/hosts.hpp"

#include "common/text.hpp"
#include "orchestrator/process/llama_cpp.hpp"
#include "orchestrator/results/corrections.hpp"

namespace shardprof::llama {
namespace {

struct ArrangedHost {
  HostType type;
  std::size_t profile = 0;
  Reach reach;

  bool is_main() const { return reach.device.empty() && reach.rpc.empty(); }
};

/// The name goes into commands, so it must be one that llama.cpp could have given.
std::string device_of(const Results& profile) {
  std::string name = profile.settings.device.text();
  if (!std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) != 0; }))
    throw Error("'" + name + "' is not a device of llama.cpp, such as CUDA0; profile it again");
  return name;
}

/// The profiled one, or if that is taken the next of its kind.
std::string free_device(const std::string& profiled, const std::vector<ArrangedHost>& hosts) {
  const std::string kind = profiled.substr(0, profiled.find_last_not_of("0123456789") + 1);
  const auto device = [](const ArrangedHost& host) { return host.reach.device; };
  std::string name = profiled;
  for (int number = 0; std::ranges::count(hosts, name, device) > 0; ++number)
    name = kind + std::to_string(number);
  return name;
}

Reach reach_of(const ClusterType& type, std::size_t index, const Results& profile,
               const std::vector<ArrangedHost>& earlier, bool has_local_cpu) {
  const bool is_stated = !type.rpc.empty();
  if (is_stated && !type.rpc[index].empty()) return {.rpc = type.rpc[index]};
  const std::string& name = type.hosts[index];
  if (!is_stated && is_rpc_address(name)) return {.rpc = name};
  const bool has_main = std::ranges::any_of(earlier, &ArrangedHost::is_main);
  if (is_stated && profile.settings.rpc)
    throw Error(name +
                " is `local`, but was profiled on a server; give its address, or profile it here");
  if (is_stated && has_main && !profile.is_accelerated())
    throw Error("two CPUs are `local`, but the main host has one; give " + name + " an address");
  const Reach unknown{.rpc = unknown_rpc_address};
  if (profile.settings.rpc) {
    const std::string address = parse_rpc_address(profile.settings.rpc.text());
    const auto server = [](const ArrangedHost& host) { return host.reach.rpc; };
    return std::ranges::count(earlier, address, server) == 0 ? Reach{.rpc = address} : unknown;
  }
  if (profile.is_accelerated()) {
    return {
        .device = free_device(device_of(profile), earlier),
        .has_unused_link = !is_stated && (type.resources.bytes_per_s || type.resources.latency_s)};
  }
  return is_stated || (!has_main && !has_local_cpu) ? Reach{} : unknown;
}

/// A device's profile has the embedding's time on that host's CPU, but no other layer's.
ArrangedHost cpu_beside(const ArrangedHost& host, const Results& profile, const Reserve& reserve) {
  ArrangedHost cpu{{"cpu", {"cpu"}, host.type.capacity}, host.profile};
  Capacity& capacity = cpu.type.capacity;
  capacity.memory_bytes = profile.system.memory_bytes.quantity().value_or(unlimited);
  reserve.keep_in(capacity, true, {});
  capacity.runtime_bytes = static_cast<double>(profile.runtime.resident_bytes.value_or(0));
  for (LayerCost& layer : std::span(capacity.layers).subspan(1)) layer.overhead_bytes = unlimited;
  return cpu;
}

/// Each transfer is between the main host and a server, and takes as long as its slower end.
void give_links_to_servers(std::vector<ArrangedHost>& hosts) {
  const double bytes_per_s = hosts.front().type.capacity.bytes_per_s;
  const double latency_s = hosts.front().type.capacity.latency_s;
  for (ArrangedHost& host : hosts) {
    Capacity& own = host.type.capacity;
    const bool is_local = host.reach.rpc.empty();
    own.bytes_per_s = is_local ? unlimited : std::min(own.bytes_per_s, bytes_per_s);
    own.latency_s = is_local ? 0 : std::max(own.latency_s, latency_s);
    if (own.bytes_per_s <= 0)
      throw Error("llama.cpp cannot reach " + host.type.hosts[0] + " with no bandwidth");
  }
}

Host host_of(const HostType& type, const Reach& reach, const Results& profile) {
  const Capacity& capacity = type.capacity;
  const bool is_server = !reach.rpc.empty();
  Host host{reach, type.hosts.at(0), capacity.memory_bytes, capacity.runtime_bytes,
            Link{capacity.latency_s, capacity.bytes_per_s}};
  host.threads = profile.settings.threads.value_or(1);
  host.prompt = profile.generation.value().prompt;
  if (is_server && !profile.settings.rpc)
    host.served_device = profile.is_accelerated() ? device_of(profile) : "CPU";
  for (const LayerCost& layer : capacity.layers)
    host.is_measured.push_back(layer.overhead_bytes != unlimited);
  host.is_lent = host.overlaps = host.has_host_buffer = !reach.device.empty();
  const LlamaTrial trial = profile.runtime.llama_cpp.value_or(LlamaTrial{});
  host.alternatives = trial.alternatives;
  if (!trial.device || (!is_server && reach.device.empty())) return host;

  const LlamaDevice& device = *trial.device;
  host.is_tried = true;
  host.profiled_link = {device.latency_s, std::max(device.bytes_per_s, 1.0)};
  host.split_s = std::max(device.detour_s - 2 * device.latency_s, 0.0);
  if (!host.served_device.empty()) return host;
  if (host.link.bytes_per_s == unlimited) host.link.bytes_per_s = host.profiled_link.bytes_per_s;
  if (host.link.latency_s == 0) host.link.latency_s = device.latency_s;
  host.is_lent = device.is_lent;
  host.overlaps = device.overlaps;
  host.has_host_buffer = device.has_host_buffer;
  return host;
}

/// A block multiplies by its gates first, and by its way down last.
int place_in_block(const std::string& tensor) {
  return tensor.starts_with("ffn_gate") ? 0 : tensor.starts_with("ffn_up") ? 1 : 2;
}

void add_experts(Cluster& cluster, const Results& profile) {
  for (int index = 0; index <= cluster.head(); ++index) {
    const Row& row = *profile.layer_row(index + 1);
    Layer& layer = cluster.layers[index];
    layer.first_tensor = layer.end_tensor = cluster.experts.size();
    layer.like = index;
    if (!row.experts || row.experts->bytes() == 0) continue;
    for (const auto& [name, bytes] : row.experts->tensors) {
      if (name.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") != std::string::npos)
        throw Error("'" + name +
                    "' is not a tensor of experts, such as ffn_up_exps; profile again");
      cluster.experts.push_back({index, name, static_cast<double>(bytes)});
    }
    layer.end_tensor = cluster.experts.size();
    std::ranges::stable_sort(std::span(cluster.experts).subspan(layer.first_tensor), {},
                             [](const ExpertTensor& one) { return place_in_block(one.name); });
    layer.expert_bytes = static_cast<double>(row.experts->bytes());
    layer.dense_bytes = std::max(layer.dense_bytes - layer.expert_bytes, 0.0);
    layer.experts = static_cast<double>(row.experts->count);
    layer.used_experts = std::min(static_cast<double>(row.experts->used), layer.experts);
    for (int other = index - 1; other > 0 && index < cluster.last_block; --other) {
      if (profile.layer_row(other + 1)->experts == row.experts) layer.like = other;
    }
  }
}

}  // namespace

std::optional<Scenario> attending(Scenario scenario, bool flash_attention) {
  for (std::size_t type = 0; type < scenario.profiles.size(); ++type) {
    Results& profile = scenario.profiles[type];
    profile = with_attention(std::move(profile), flash_attention);
    if ((profile.llama_settings().flash_attention == "on") != flash_attention) return std::nullopt;
    const Results corrected = as_in_stages(profile);
    for (const auto& [range, row] : corrected.layer_rows) {
      LayerCost& cost = scenario.problem.types[type].capacity.layers[range.first - 1];
      cost.curves = Curves::of(row, corrected);
      cost.variation = variation_of(row.samples);
      cost.prefill_variation = prefill_variation_of(row, corrected);
    }
  }
  return scenario;
}

double Host::factor_with_threads(const std::string& phase, int count) const {
  const auto found = std::ranges::find_if(alternatives, [&](const Alternative& one) {
    return one.phase == phase && one.threads == count;
  });
  return found != alternatives.end() ? found->factor : 1;
}

double Host::unpacked_factor(const std::string& phase) const {
  const auto found = std::ranges::find_if(
      alternatives, [&](const Alternative& one) { return one.phase == phase && one.is_unpacked; });
  return found != alternatives.end() ? found->factor : 1;
}

Cluster::Cluster(const Scenario& scenario, const std::vector<Reach>& reaches)
    : problem(scenario.problem),
      hidden_bytes(problem.token_bytes.at(1)),
      logits_bytes(problem.token_bytes.back()),
      settings(scenario.profiles[0].llama_settings()),
      has_blas(scenario.profiles[0].system.blas.value_or("none") != "none"),
      has_config_file(!llama_config_files().empty()) {
  for (std::size_t type = 0; type < reaches.size(); ++type)
    hosts.push_back(host_of(problem.types[type], reaches[type], scenario.profiles[type]));
  for (const bool flash_attention : {true, false}) {
    const std::optional<Scenario> own = attending(scenario, flash_attention);
    for (std::size_t type = 0; own && type < hosts.size(); ++type) {
      const Results corrected = as_in_stages(own->profiles[type]);
      for (const auto& [range, row] : corrected.layer_rows) {
        const LayerCost& cost = own->problem.types[type].capacity.layer(range.first);
        hosts[type].layers[flash_attention].push_back({cost.curves,
                                                       Curves::of_experts(row, corrected),
                                                       cost.variation, cost.prefill_variation});
      }
    }
  }
  for (const LayerCost& cost : problem.types[0].capacity.layers)
    layers.push_back({static_cast<double>(cost.weights_bytes)});
  for (const auto& [name, bytes] : problem.types[0].capacity.layers.back().shared_weights)
    tied_bytes += static_cast<double>(bytes);
  // The blocks for drafting follow the last one that runs, and take no time.
  constexpr double no_time_s = 1e-8;
  const Results& first = scenario.profiles[0];
  last_block = head() - 1;
  while (last_block > 1 && first.layer_row(last_block + 1)->time_s < no_time_s) --last_block;
  const auto splits_blocks = [](const Results& profile) {
    return std::ranges::all_of(profile.layer_rows,
                               [](const auto& one) { return one.second.expert_bytes.has_value(); });
  };
  if (std::ranges::all_of(scenario.profiles, splits_blocks)) add_experts(*this, first);
}

void Cluster::note_free_memory(std::size_t index, double bytes) {
  constexpr double rounding_bytes = 1 << 20;
  Host& host = hosts[index];
  Capacity& capacity = problem.types[index].capacity;
  host.free_bytes = bytes + rounding_bytes;
  const double missing_bytes =
      host.memory_bytes + capacity.reserve_bytes - host.runtime_bytes - bytes;
  if (host.states_memory || host.memory_bytes == unlimited || missing_bytes < rounding_bytes)
    return;
  host.taken_bytes = missing_bytes;
  capacity.runtime_bytes = host.runtime_bytes += missing_bytes;
}

std::vector<Reach> arrange_hosts(Scenario& scenario, const Reserve& reserve) {
  const shardprof::Cluster& cluster = scenario.cluster;
  bool has_local_cpu = false;
  for (std::size_t index = 0; index < cluster.size(); ++index) {
    has_local_cpu = has_local_cpu || (!scenario.profiles[index].is_accelerated() &&
                                      std::ranges::count(cluster[index].rpc, "") > 0);
  }
  std::vector<ArrangedHost> hosts;
  for (std::size_t index = 0; index < cluster.size(); ++index) {
    const ClusterType& type = cluster[index];
    for (std::size_t i = 0; i < type.hosts.size() && i <= most_devices; ++i) {
      hosts.push_back({{type.name, {type.hosts[i]}, scenario.problem.types[index].capacity},
                       index,
                       reach_of(type, i, scenario.profiles[index], hosts, has_local_cpu)});
      hosts.back().reach.states_memory = type.resources.states_memory();
    }
  }
  if (std::ranges::none_of(hosts, &ArrangedHost::is_main)) {
    const ArrangedHost& nearest = *std::ranges::min_element(
        hosts, {}, [](const auto& host) { return host.reach.device.empty(); });
    hosts.push_back(cpu_beside(nearest, scenario.profiles[nearest.profile], reserve));
  }
  std::ranges::stable_partition(hosts, &ArrangedHost::is_main);
  give_links_to_servers(hosts);

  const std::vector<Results> profiles = std::exchange(scenario.profiles, {});
  const std::vector<std::string> files = std::exchange(scenario.profile_files, {});
  scenario.problem.types.clear();
  std::vector<Reach> reaches;
  for (ArrangedHost& host : hosts) {
    scenario.problem.types.push_back(std::move(host.type));
    scenario.profiles.push_back(profiles[host.profile]);
    scenario.profile_files.push_back(files[host.profile]);
    reaches.push_back(host.reach);
  }
  scenario.states_runtime.assign(hosts.size(), true);
  return reaches;
}

}  // namespace shardprof::llama
