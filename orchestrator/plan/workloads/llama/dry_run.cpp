#include "orchestrator/plan/workloads/llama/dry_run.hpp"

#include <fmt/format.h>
#include <numeric>
#include <regex>

#include "common/llama_log.hpp"
#include "orchestrator/process/llama_cpp.hpp"

namespace shardprof::llama {
namespace {

constexpr double mebibyte = 1 << 20;
constexpr double dry_run_timeout_s = 300;

std::vector<std::string> joined(std::vector<std::string> first,
                                const std::vector<std::string>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Stages stages_with(const Cluster& cluster, const std::vector<std::size_t>& layer_hosts) {
  Stages stages;
  int number = 0;
  for (const std::size_t host : layer_hosts) {
    ++number;
    if (stages.empty() || stages.back().type != host)
      stages.push_back(cluster.stage_on(host, {number}));
    stages.back().layers.last = number;
  }
  return stages;
}

/// This is llama.cpp's rule for -ngl and -ts, in its own precision.
Stages placed_by_shares(const Cluster& cluster, const std::vector<std::size_t>& hosts,
                        std::vector<float> shares, int offloaded_layers) {
  std::partial_sum(shares.begin(), shares.end(), shares.begin());
  for (float& share : shares) share /= shares.back();
  std::vector<std::size_t> layer_hosts(cluster.layers.size() - offloaded_layers);
  for (int i = 0; i < offloaded_layers; ++i) {
    const float place = static_cast<float>(i) / static_cast<float>(offloaded_layers);
    layer_hosts.push_back(hosts.at(std::ranges::upper_bound(shares, place) - shares.begin()));
  }
  return stages_with(cluster, layer_hosts);
}

/// Among several devices, a real load may pack a buffer a few hidden states less tightly.
double spare_bytes(const Cluster& cluster, const Placement& placement) {
  constexpr double spare_states = 3;
  const bool has_several = placement.stages.size() > 2;
  return has_several ? spare_states * cluster.hidden_bytes * placement.settings.micro_batch : 0;
}

/// Whether the GPU that computes the CPU's part of a prompt has no layer, and so is no stage.
bool lends_without_layers(const Cluster& cluster, const std::vector<std::size_t>& hosts,
                          const Placement& placement, const Generation& generation) {
  const auto lender =
      std::ranges::find_if(hosts, [&](std::size_t host) { return cluster.hosts[host].is_lent; });
  return lender != hosts.end() && generation.prompt >= llama_lent_tokens &&
         holds_more_than_embedding(placement) &&
         std::ranges::count(placement.stages, *lender, &Stage::type) == 0;
}

}  // namespace

double allowance_bytes(const Cluster& cluster, const Placement& placement) {
  return mebibyte + spare_bytes(cluster, placement);
}

DryRuns::DryRuns(std::shared_ptr<const Cluster> cluster, std::string model, std::string obstacle)
    : cluster_(std::move(cluster)), model_(std::move(model)) {
  if (!obstacle.empty()) obstacle_ = std::move(obstacle);
}

std::string DryRuns::run(std::vector<std::string> flags, double timeout_s) const {
  Launch launch = llama_cpp_launch("llama-fit-params", std::move(flags));
  launch.joins_errors = true;
  return run_program(std::move(launch), timeout_s).output;
}

// Every build that has --fit logs this table, but only the later ones have --fit-print.
DryRuns::Report DryRuns::report_on(const std::vector<std::string>& flags,
                                   const Devices& devices) const {
  static const std::regex row(R"(\| +- (\S+).*?(\d+) = +(\d+) \+ +(\d+) \+ +(\d+))");
  // With this margin anything fits. Otherwise the program may fail, and lose the end of its log.
  const std::string log =
      run(joined(joined({"-m", model_}, flags), {"--fit-target", "-100000000", "-v"}),
          dry_run_timeout_s);
  const std::size_t table = log.find("memory breakdown [MiB]");
  if (table == std::string::npos)
    throw Error("llama.cpp's dry run of " + join(flags, " ") + " has failed: " + cause_in_log(log));
  Report report{Memories(cluster_->hosts.size()), {0}};
  const std::string before = log.substr(0, table);
  for (const LoggedLayer& layer : logged_layers(before))
    report.layer_hosts.push_back(devices.host_named(layer.device));
  for (const auto& [type, bytes] : logged_compute_buffers(before))
    report.memories[devices.host_named(type)].buffer_bytes += static_cast<double>(bytes);

  std::map<std::size_t, std::pair<double, double>> totals;  // Each has all, and the buffers in it.
  const std::vector<std::string> lines = split(log.substr(table), '\n');
  for (const std::string& line : std::span(lines).subspan(1)) {
    std::smatch found;
    if (!std::regex_search(line, found, row)) break;
    const std::size_t host = devices.host_named(found[1]);
    // The table leaves out each figure's fraction.
    totals[host].first += (std::stod(found[2]) + 1) * mebibyte;
    totals[host].second += std::stod(found[5]) * mebibyte;
    report.memories[host].weights_bytes += std::stod(found[3]) * mebibyte;
    report.memories[host].cache_bytes += std::stod(found[4]) * mebibyte;
  }
  for (const auto& [host, total] : totals) {
    HostMemory& own = report.memories[host];
    // It counts a buffer that the CPU shares with a BLAS once for each.
    const double twice_bytes = std::max(total.second - own.buffer_bytes - mebibyte / 100, 0.0);
    own.other_bytes = total.first - twice_bytes - own.bytes();
  }
  return report;
}

std::string DryRuns::obstacle_to_model() const {
  if (!fs::exists(model_)) return model_ + " is not on this machine";
  try {
    const Devices none(*cluster_, std::vector<std::size_t>());
    const Report report = report_on(joined({"-ngl", "0", "-c", "256"}, none.flags()), none);
    double bytes = 0;
    for (const Layer& layer : cluster_->layers) bytes += layer.dense_bytes + layer.expert_bytes;
    // Builds differ in whether they load the blocks for drafting, and the head twice.
    double slack_bytes = 4 * mebibyte + bytes / 100 + cluster_->tied_bytes;
    for (int layer = cluster_->last_block + 1; layer < cluster_->head(); ++layer)
      slack_bytes += 2 * bytes / cluster_->head();
    const bool is_same = report.layer_hosts.size() == cluster_->layers.size() &&
                         std::abs(report.memories[0].weights_bytes - bytes) <= slack_bytes;
    return is_same ? "" : model_ + " is not the file that was profiled";
  } catch (const Error& error) {
    return error.what();
  }
}

std::optional<double> DryRuns::listed_free_bytes(std::size_t index) {
  // A server that is busy with another client would keep this one waiting.
  constexpr double server_timeout_s = 10;
  const Host& host = cluster_->hosts[index];
  if (host.rpc == unknown_rpc_address) return std::nullopt;
  if (!listings_.contains(host.rpc)) {
    std::string& listing = listings_[host.rpc];
    try {
      listing = host.rpc.empty() ? run({"--list-devices"}, dry_run_timeout_s)
                                 : run({"--rpc", host.rpc, "--list-devices"}, server_timeout_s);
    } catch (const TimedOut&) {
      return std::nullopt;
    }
  }
  const std::string& listing = listings_[host.rpc];
  if (!host.rpc.empty() && listing.find(" RPC1: ") != std::string::npos) {
    throw Error("the rpc-server at " + host.rpc +
                " offers several devices; start one for each with its -d");
  }
  const std::regex pattern("\n +" + (host.rpc.empty() ? host.device : "RPC0") +
                           R"(: .*\([1-9]\d* MiB, (\d+) MiB free\))");
  std::smatch found;
  if (!std::regex_search(listing, found, pattern)) return std::nullopt;
  return std::stod(found[1]) * mebibyte;
}

std::string DryRuns::obstacle_to(const Stages& stages) {
  if (!obstacle_) obstacle_ = obstacle_to_model();
  if (!obstacle_->empty()) return *obstacle_;
  for (const Stage& stage : std::span(stages).subspan(1)) {
    const Host& host = cluster_->hosts[stage.type];
    if (listed_free_bytes(stage.type)) continue;
    if (host.rpc.empty()) return "the llama.cpp here has no device " + host.device;
    return host.rpc == unknown_rpc_address ? "the address of " + host.name + " is not known"
                                           : "no rpc-server offers a device at " + host.rpc;
  }
  return "";
}

std::optional<double> DryRuns::free_bytes_of(std::size_t host) {
  return obstacle_to({Stage{}, Stage{host}}).empty() ? listed_free_bytes(host) : std::nullopt;
}

const Memories& DryRuns::memories_of(const Placement& placement, const Generation& generation) {
  const std::vector<std::string> flags = flags_of(*cluster_, placement, generation);
  if (const auto known = memories_.find(flags); known != memories_.end()) return known->second;
  Report report = report_on(flags, Devices(*cluster_, placement.stages));
  if (report.layer_hosts != hosts_of_layers(placement.stages)) {
    throw Error("with " + join(flags, " ") +
                ", this llama.cpp would put layers elsewhere than planned, as the builds from "
                "before 2026 do that leave the head out of -ngl; update it");
  }
  report.memories[0].other_bytes += cluster_->logits_bytes * generation.users;
  for (const Stage& stage : std::span(placement.stages).subspan(1))
    report.memories[stage.type].other_bytes += spare_bytes(*cluster_, placement);
  return memories_[flags] = std::move(report.memories);
}

std::optional<DryRuns::Fitted> DryRuns::fit(const std::vector<std::size_t>& hosts,
                                            const RunSettings& settings,
                                            const Generation& generation) {
  std::vector<std::string> margins;
  for (const std::size_t index : hosts) {
    const Host& host = cluster_->hosts[index];
    const std::optional<double> free_bytes = free_bytes_of(index);
    if (!free_bytes) return std::nullopt;
    const double margin = (*free_bytes - host.memory_bytes + host.runtime_bytes) / mebibyte;
    if (margin < -1) return std::nullopt;
    // The free memory was rounded down, and the margin must make up for that.
    margins.push_back(fmt::format("{:.0f}", std::max(std::ceil(margin) + 1, 0.0)));
  }
  // The first builds take only one margin for all devices.
  if (std::ranges::count(margins, margins.at(0)) == std::ssize(margins)) margins.resize(1);
  const Devices devices(*cluster_, hosts);
  const std::vector<std::string> given =
      joined(devices.flags(), settings_flags(*cluster_, settings, generation));
  const std::string output =
      run(joined(joined({"-m", model_}, given), {"--fit-target", join(margins, ",")}),
          dry_run_timeout_s);
  const std::size_t start = output.rfind("-c ");
  const std::size_t layers = output.find(" -ngl ", start);
  if (layers == std::string::npos) return std::nullopt;
  const std::string chosen = trim(output.substr(layers, output.find('\n', layers) - layers));
  Fitted fitted{.flags = join(given, " ") + " " + chosen};
  const std::vector<std::string> flags = words_of(fitted.flags);
  if (cluster_->experts.empty() && std::ranges::count(flags, "-ot") > 0) return fitted;
  const Stages stages = stages_with(*cluster_, report_on(flags, devices).layer_hosts);
  const Placement placement = read_flags(*cluster_, devices, stages, settings, flags);
  const auto has_stage = [&](std::size_t host) {
    return std::ranges::count(stages, host, &Stage::type) == 1;
  };
  if (std::ranges::all_of(placement.experts, has_stage) &&
      !lends_without_layers(*cluster_, hosts, placement, generation))
    fitted.placement = placement;
  return fitted;
}

std::vector<std::size_t> default_hosts(const Cluster& cluster) {
  std::vector<std::size_t> hosts(cluster.hosts.size() - 1);
  std::iota(hosts.begin(), hosts.end(), 1);
  std::ranges::stable_partition(hosts,
                                [&](std::size_t host) { return !cluster.hosts[host].rpc.empty(); });
  hosts.resize(std::min<std::size_t>(hosts.size(), cluster.problem.most_stages - 1));
  return hosts;
}

Placement imitate_fit(const Cluster& cluster, const RunSettings& settings,
                      const Generation& generation) {
  const std::vector<std::size_t> hosts = default_hosts(cluster);
  const auto room_of = [&](std::size_t host) {
    return cluster.hosts[host].memory_bytes - cluster.hosts[host].runtime_bytes;
  };
  std::vector<float> shares(hosts.size());
  std::ranges::transform(hosts, shares.begin(), [&](std::size_t host) {
    return static_cast<float>(std::clamp(room_of(host), 1.0, 1e18));
  });
  const MemoryModel memory(cluster, settings, generation);
  const auto fits = [&](const Placement& placement) {
    const Memories memories = memory.estimate(placement);
    return std::ranges::all_of(std::span(placement.stages).subspan(1), [&](const Stage& stage) {
      return memories[stage.type].bytes() < room_of(stage.type);
    });
  };
  for (int layers = hosts.empty() ? 0 : cluster.head();; --layers) {
    Placement whole =
        whole_blocks(cluster, placed_by_shares(cluster, hosts, shares, layers), settings);
    if (fits(whole)) return whole;
    Placement placement{whole.stages, std::vector<std::size_t>(cluster.experts.size()), settings};
    if (!fits(placement)) continue;
    for (std::size_t i = 0; i < cluster.experts.size(); ++i) {
      placement.experts[i] = whole.experts[i];
      if (!fits(placement)) placement.experts[i] = 0;
    }
    return placement;
  }
}

}  // namespace shardprof::llama
