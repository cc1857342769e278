#include "orchestrator/plan/llama_cpp.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <numeric>

#include "common/text.hpp"
#include "orchestrator/plan/consumers.hpp"
#include "orchestrator/results/corrections.hpp"

namespace shardprof {
namespace {

/// Its scheduler takes 16 backends, of which the CPU is one and a BLAS may be another.
constexpr int most_llama_devices = 14;

constexpr std::uint64_t mib = 1 << 20;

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
    return {.device = free_device(profile.settings.device.text(), earlier),
            .is_guessed = !is_stated && (type.resources.bytes_per_s || type.resources.latency_s)};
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

/// Empty if a profile lacks it.
std::optional<Scenario> attending(Scenario scenario, bool flash_attention) {
  for (std::size_t type = 0; type < scenario.profiles.size(); ++type) {
    Results& profile = scenario.profiles[type];
    profile = with_attention(std::move(profile), flash_attention);
    if ((profile.llama_settings().flash_attention == "on") != flash_attention) return std::nullopt;
    const Results corrected = as_in_stages(profile);
    for (const auto& [range, row] : corrected.layer_rows) {
      for (Problem* problem : {&scenario.problem, &scenario.as_profiled}) {
        LayerCost& cost = problem->types[type].capacity.layers[range.first - 1];
        cost.curves = Curves::of(row, corrected);
        cost.swings = swings_of(row.samples);
        cost.prefill_swings = prefill_swings_of(row, corrected);
      }
    }
  }
  return scenario;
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

void arrange_for_llama_cpp(Scenario& scenario, const Cluster& cluster, const Reserve& reserve) {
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
  for (ArrangedHost& host : hosts) {
    scenario.problem.types.push_back(std::move(host.type));
    scenario.profiles.push_back(profiles[host.profile]);
    scenario.profile_files.push_back(files[host.profile]);
    scenario.llama_hosts.push_back(host.reach);
  }
  scenario.states_runtime.assign(hosts.size(), true);
}

void apply_llama_cpp_rules(Scenario& scenario, const PlanRequest& request) {
  if (scenario.llama_hosts.empty()) {
    if (request.flash_attention) throw UsageError("--flash-attn is for results of llama.cpp");
    return;
  }
  check_users_of_llama_cpp(scenario.generation.value());
  Problem& problem = scenario.problem;
  problem.most_stages = std::min(problem.most_stages, most_llama_devices + 1);
  for (HostType& type : std::span(problem.types).subspan(1))
    type.capacity.layers[0].overhead_bytes = unlimited;
  scenario.as_profiled = problem;
  if (!request.flash_attention) {
    if (!ways_to_attend(scenario).empty()) return;
    throw Error(
        "some profiles have flash attention only on, and others only off, but llama.cpp "
        "has one setting for all; profile them alike");
  }
  std::optional<Scenario> settled = attending(scenario, *request.flash_attention);
  if (!settled) {
    throw UsageError(
        fmt::format("a profile lacks flash attention {0}; profile with --flash-attn {0}",
                    *request.flash_attention ? "on" : "off"));
  }
  scenario = std::move(*settled);
}

std::vector<Scenario> ways_to_attend(const Scenario& scenario) {
  std::vector<Scenario> ways;
  for (const bool flash_attention : {true, false}) {
    if (scenario.llama_hosts.empty()) break;
    if (auto way = attending(scenario, flash_attention)) ways.push_back(std::move(*way));
  }
  return ways;
}

Offloaded offloaded(const Scenario& scenario, const Stages& stages) {
  Offloaded all;
  for (const Stage& stage : std::span(stages).subspan(1)) {
    const LlamaHost& host = scenario.llama_hosts[stage.type];
    all.devices.push_back(host.rpc.empty() ? host.device
                                           : fmt::format("RPC{}", all.servers.size()));
    all.layers.push_back(stage.layers.size());
    if (!host.rpc.empty()) all.servers.push_back(host.rpc);
  }
  return all;
}

std::string obstacle_to_flags(const Scenario& scenario, const Stages& stages) {
  std::vector<std::string> unknown;
  for (const Stage& stage : stages) {
    const LlamaHost& host = scenario.llama_hosts[stage.type];
    if (host.rpc == unknown_rpc_address) unknown.push_back(stage.host);
    if (host.is_guessed) {
      return stage.host +
             " has a link but no address, so it may or may not be a GPU of the main host; give "
             "the key `rpc` in a cluster file its address, or `local`";
    }
  }
  if (unknown.empty()) return "";
  return "llama.cpp reaches " + join(unknown, ", ") +
         " through an rpc-server; give its address with the key `rpc` in a cluster file";
}

std::uint64_t prompt_cache_bytes(const Scenario& scenario, const Stages& stages) {
  constexpr double servers_default_mib = 8192;
  const double free_bytes = cost_of(scenario.problem, stages).stages.at(0).headroom_bytes;
  return whole_bytes(std::clamp(std::floor(free_bytes / mib), 0.0, servers_default_mib) * mib);
}

bool can_be_predicted(const Scenario& scenario, const Stages& stages) {
  const auto parts_cache = [&](const Stage& one) {
    return parts_shared_cache(scenario, one.layers.last);
  };
  return cost_of(scenario.problem, stages).fits && std::ranges::none_of(stages, parts_cache);
}

std::string llama_cpp_flags(const Scenario& scenario, const Stages& stages) {
  if (const std::string obstacle = obstacle_to_flags(scenario, stages); !obstacle.empty())
    throw UsageError(obstacle);
  const auto [servers, devices, layers] = offloaded(scenario, stages);
  const Results& main = scenario.profiles[0];
  const LlamaSettings settings = main.llama_settings();
  const LlamaSettings usual;
  const Generation& generation = scenario.generation.value();
  std::string flags = fmt::format("-ngl {}", std::reduce(layers.begin(), layers.end()));
  if (!layers.empty()) flags += fmt::format(" -ts {}", fmt::join(layers, ","));
  // It looks each device up as it reads the flag, so the servers must come first.
  if (!servers.empty()) flags += " --rpc " + join(servers, ",");
  flags += fmt::format(" --device {} -c {} -np {} -fa {} -t {}",
                       devices.empty() ? "none" : join(devices, ","),
                       std::int64_t{generation.context} * generation.users, generation.users,
                       settings.flash_attention, main.settings.threads.value_or(1));
  if (settings.micro_batch > llama_batch_tokens)
    flags += fmt::format(" -b {}", settings.micro_batch);
  if (settings.micro_batch != usual.micro_batch)
    flags += fmt::format(" -ub {}", settings.micro_batch);
  if (settings.cache_type_k != usual.cache_type_k) flags += " -ctk " + settings.cache_type_k;
  if (settings.cache_type_v != usual.cache_type_v) flags += " -ctv " + settings.cache_type_v;
  return flags + fmt::format(" --cache-ram {}", prompt_cache_bytes(scenario, stages) / mib);
}

std::vector<std::string> llama_cpp_warnings(const Scenario& scenario, const Stages& stages) {
  std::vector<std::string> warnings;
  const Offloaded others = offloaded(scenario, stages);
  const Recorded<std::string>& build = scenario.profiles[0].system.llama_cpp;
  for (const Stage& stage : stages) {
    if (const auto& own = scenario.profiles[stage.type].system.llama_cpp;
        own.text() != build.text()) {
      warnings.push_back(
          fmt::format("{} was profiled with another llama.cpp ({}) than the main host ({}); they "
                      "must run the same",
                      stage.host, own.text(), build.text()));
    }
  }
  if (stages[0].layers.size() > 1 && others.servers.size() < others.devices.size()) {
    warnings.emplace_back(
        "llama.cpp lends a GPU to the CPU's blocks for a long prompt, so the first token may come "
        "sooner than predicted");
  }
  return warnings;
}

Stages split_by_memory(const Scenario& scenario) {
  const Problem& problem = scenario.problem;
  std::vector<std::size_t> types(problem.types.size() - 1);
  std::iota(types.begin(), types.end(), 1);
  std::ranges::stable_partition(
      types, [&](std::size_t type) { return !scenario.llama_hosts[type].rpc.empty(); });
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
