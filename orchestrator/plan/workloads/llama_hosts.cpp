#include "orchestrator/plan/workloads/llama_hosts.hpp"

#include <numeric>

#include "common/text.hpp"

namespace shardprof {
namespace {

struct ArrangedHost {
  HostType type;
  std::size_t profile = 0;
  LlamaHost reach;

  bool is_main() const { return reach.device.empty() && reach.rpc.empty(); }
};

/// The profiled one, or if that is taken the next of its kind.
std::string free_device(const std::string& profiled, const std::vector<ArrangedHost>& hosts) {
  if (!std::ranges::all_of(profiled, [](unsigned char c) { return std::isalnum(c) != 0; }))
    throw Error("'" + profiled + "' is not a device of llama.cpp, such as CUDA0; profile it again");
  const std::string kind = profiled.substr(0, profiled.find_last_not_of("0123456789") + 1);
  const auto device = [](const ArrangedHost& host) { return host.reach.device; };
  std::string name = profiled;
  for (int number = 0; std::ranges::count(hosts, name, device) > 0; ++number)
    name = kind + std::to_string(number);
  return name;
}

LlamaHost reach_of(const ClusterType& type, std::size_t index, const Results& profile,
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
  const LlamaHost unknown{.rpc = unknown_rpc_address};
  if (profile.settings.rpc) {
    const std::string address = parse_rpc_address(profile.settings.rpc.text());
    const auto server = [](const ArrangedHost& host) { return host.reach.rpc; };
    return std::ranges::count(earlier, address, server) == 0 ? LlamaHost{.rpc = address} : unknown;
  }
  if (profile.is_accelerated()) {
    return {
        .device = free_device(profile.settings.device.text(), earlier),
        .has_unused_link = !is_stated && (type.resources.bytes_per_s || type.resources.latency_s)};
  }
  return is_stated || (!has_main && !has_local_cpu) ? LlamaHost{} : unknown;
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

/// llama.cpp's rule, in its own precision. `types` are the devices in order.
Stages placed_by_shares(const Scenario& scenario, const std::vector<std::size_t>& types,
                        std::vector<float> shares, int offloaded_layers) {
  std::partial_sum(shares.begin(), shares.end(), shares.begin());
  for (float& share : shares) share /= shares.back();
  const std::vector<HostType>& all = scenario.problem.types;
  const int kept = scenario.problem.layers() - offloaded_layers;
  Stages stages{{0, all[0].hosts[0], {1, kept}}};
  for (int i = 0; i < offloaded_layers; ++i) {
    const float place = static_cast<float>(i) / static_cast<float>(offloaded_layers);
    const std::size_t type = types.at(std::ranges::upper_bound(shares, place) - shares.begin());
    if (stages.back().type != type) stages.push_back({type, all[type].hosts[0], {kept + i + 1}});
    stages.back().layers.last = kept + i + 1;
  }
  return stages;
}

}  // namespace

std::vector<LlamaHost> arrange_for_llama_cpp(Scenario& scenario, const Reserve& reserve) {
  const Cluster& cluster = scenario.cluster;
  bool has_local_cpu = false;
  for (std::size_t index = 0; index < cluster.size(); ++index) {
    has_local_cpu = has_local_cpu || (!scenario.profiles[index].is_accelerated() &&
                                      std::ranges::count(cluster[index].rpc, "") > 0);
  }
  std::vector<ArrangedHost> hosts;
  for (std::size_t index = 0; index < cluster.size(); ++index) {
    const ClusterType& type = cluster[index];
    for (std::size_t i = 0; i < type.hosts.size() && i <= most_llama_devices; ++i) {
      hosts.push_back({{type.name, {type.hosts[i]}, scenario.problem.types[index].capacity},
                       index,
                       reach_of(type, i, scenario.profiles[index], hosts, has_local_cpu)});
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
  std::vector<LlamaHost> reaches;
  for (ArrangedHost& host : hosts) {
    scenario.problem.types.push_back(std::move(host.type));
    scenario.profiles.push_back(profiles[host.profile]);
    scenario.profile_files.push_back(files[host.profile]);
    reaches.push_back(host.reach);
  }
  scenario.states_runtime.assign(hosts.size(), true);
  return reaches;
}

Stages split_by_memory(const Scenario& scenario, const std::vector<LlamaHost>& hosts) {
  const Problem& problem = scenario.problem;
  std::vector<std::size_t> types(problem.types.size() - 1);
  std::iota(types.begin(), types.end(), 1);
  std::ranges::stable_partition(types, [&](std::size_t type) { return !hosts[type].rpc.empty(); });
  types.resize(std::min<std::size_t>(types.size(), most_llama_devices));
  std::vector<float> shares;
  for (const std::size_t type : types) {
    const Capacity& capacity = problem.types[type].capacity;
    shares.push_back(
        static_cast<float>(std::clamp(capacity.memory_bytes - capacity.runtime_bytes, 1.0, 1e18)));
  }
  for (int layers = types.empty() ? 0 : problem.layers() - 1;; --layers) {
    Stages stages = placed_by_shares(scenario, types, shares, layers);
    const std::vector<StageCost> costs = cost_of(problem, stages).stages;
    const auto fits = [](const StageCost& cost) { return cost.headroom_bytes > 0; };
    if (std::ranges::all_of(std::span(costs).subspan(1), fits)) return stages;
  }
}

}  // namespace shardprof
