#include "orchestrator/plan/workloads/llama/placement.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <numeric>
#include <regex>

namespace shardprof::llama {
namespace {

using Words = std::vector<std::string>;

void append(Words& words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
}

std::string tensor_name(const ExpertTensor& tensor) {
  return fmt::format("blk.{}.{}", tensor.layer - 1, tensor.name);
}

/// Whether the pattern of a value of -ot, as in "PATTERN=CPU", takes that tensor.
bool is_moved_by(const std::string& override, const ExpertTensor& tensor) {
  try {
    return std::regex_search(tensor_name(tensor) + ".weight",
                             std::regex(override.substr(0, override.find('='))));
  } catch (const std::regex_error&) {
    throw Error("'" + override + "' is no value of llama.cpp's -ot; plan again");
  }
}

/// Returns values of -ot that mean the same, with none of the characters that a shell would act on.
Words spelled_out(std::string override) {
  std::erase(override, '\\');
  if (const std::size_t rest = override.find(".*="); rest != std::string::npos)
    override.erase(rest, 2);
  const std::size_t open = override.find('(');
  const std::size_t close = override.find(')', open);
  if (close == std::string::npos) return {override};
  Words all;
  for (const std::string& choice : split(override.substr(open + 1, close - open - 1), '|'))
    append(all, spelled_out(override.substr(0, open) + choice + override.substr(close + 1)));
  return all;
}

Words expert_flags(const Cluster& cluster, const Placement& placement, const Devices& devices) {
  const std::vector<std::size_t> own = hosts_of_layers(placement.stages);
  int first_blocks = 0;  // So many have all their experts on the CPU.
  for (std::size_t i = 0; i < cluster.experts.size() && placement.experts[i] == 0; ++i) {
    const int layer = cluster.experts[i].layer;
    if (i + 1 == cluster.layers[layer].end_tensor && own[layer] != 0) first_blocks = layer;
  }
  Words overrides = placement.other_overrides;
  for (std::size_t i = 0; i < cluster.experts.size(); ++i) {
    const ExpertTensor& tensor = cluster.experts[i];
    const std::size_t host = placement.experts[i];
    const auto moves_it = [&](const std::string& one) { return is_moved_by(one, tensor); };
    if (tensor.layer <= first_blocks || host == own[tensor.layer] ||
        std::ranges::any_of(placement.other_overrides, moves_it))
      continue;
    const Layer& layer = cluster.layers[tensor.layer];
    const auto all = std::span(placement.experts)
                         .subspan(layer.first_tensor, layer.end_tensor - layer.first_tensor);
    const bool are_together = std::ranges::count(all, host) == std::ssize(all);
    if (are_together && i > layer.first_tensor) continue;
    overrides.push_back(tensor_name({tensor.layer, are_together ? "ffn_.+exps" : tensor.name}) +
                        "=" + devices.buffer_type_of.at(host));
  }
  Words flags;
  if (first_blocks > 0) flags = {"--n-cpu-moe", std::to_string(first_blocks)};
  if (!overrides.empty()) append(flags, {"-ot", join(overrides, ",")});
  return flags;
}

std::vector<std::size_t> hosts_after_cpu(const Stages& stages) {
  std::vector<std::size_t> hosts;
  for (const Stage& stage : std::span(stages).subspan(1)) hosts.push_back(stage.type);
  return hosts;
}

}  // namespace

std::vector<std::size_t> hosts_of_layers(const Stages& stages) {
  std::vector<std::size_t> hosts;
  for (const Stage& stage : stages) hosts.resize(stage.layers.last, stage.type);
  return hosts;
}

bool holds_more_than_embedding(const Placement& placement) {
  return placement.stages[0].layers.last > 1 || std::ranges::count(placement.experts, 0U) > 0;
}

Placement whole_blocks(const Cluster& cluster, const Stages& stages, const RunSettings& settings) {
  Placement placement{stages, std::vector<std::size_t>(cluster.experts.size()), settings};
  const std::vector<std::size_t> own = hosts_of_layers(stages);
  std::ranges::transform(cluster.experts, placement.experts.begin(),
                         [&](const ExpertTensor& tensor) { return own[tensor.layer]; });
  return placement;
}

Devices::Devices(const Cluster& cluster, const std::vector<std::size_t>& hosts)
    : name_of{{0, "cpu"}}, buffer_type_of{{0, "CPU"}} {
  for (const std::size_t index : hosts) {
    const Host& host = cluster.hosts[index];
    const bool is_server = !host.rpc.empty();
    name_of[index] =
        names.emplace_back(is_server ? fmt::format("RPC{}", servers.size()) : host.device);
    // The number is that of the device on its server, which has only one.
    buffer_type_of[index] = is_server ? "RPC0[" + host.rpc + "]" : host.device;
    if (is_server) servers.push_back(host.rpc);
  }
}

Devices::Devices(const Cluster& cluster, const Stages& stages)
    : Devices(cluster, hosts_after_cpu(stages)) {}

Words Devices::flags() const {
  Words words;
  // It looks each device up as it reads the flag, so the servers must come first.
  if (!servers.empty()) words = {"--rpc", join(servers, ",")};
  append(words, {"--device", names.empty() ? "none" : join(names, ",")});
  return words;
}

std::size_t Devices::host_named(const std::string& name) const {
  for (const auto& [host, own] : name_of) {
    if (name == own || name == buffer_type_of.at(host)) return host;
  }
  return 0;
}

Words settings_flags(const Cluster& cluster, const RunSettings& settings,
                     const Generation& generation) {
  Words flags{"-c",  std::to_string(std::int64_t{generation.context} * generation.users),
              "-np", std::to_string(generation.users),
              "-fa", settings.flash_attention ? "on" : "off",
              "-t",  std::to_string(settings.threads)};
  if (settings.prompt_threads != settings.threads)
    append(flags, {"-tb", std::to_string(settings.prompt_threads)});
  LlamaSettings own = cluster.settings;
  own.micro_batch = settings.micro_batch;
  append(flags, llama_flags_for(own, cluster.has_config_file));
  if (!settings.lends) flags.emplace_back("--no-op-offload");
  return flags;
}

Words flags_of(const Cluster& cluster, const Placement& placement, const Generation& generation) {
  std::vector<int> layers;
  for (const Stage& stage : std::span(placement.stages).subspan(1))
    layers.push_back(stage.layers.size());
  Words flags{"-ngl", std::to_string(std::reduce(layers.begin(), layers.end()))};
  if (!layers.empty()) append(flags, {"-ts", fmt::format("{}", fmt::join(layers, ","))});
  const Devices devices(cluster, placement.stages);
  append(flags, devices.flags());
  append(flags, expert_flags(cluster, placement, devices));
  append(flags, settings_flags(cluster, placement.settings, generation));
  return flags;
}

Placement read_flags(const Cluster& cluster, const Devices& devices, const Stages& stages,
                     const RunSettings& settings, const Words& flags) {
  const auto count_after = [&](const char* flag, int otherwise) {
    const auto found = std::ranges::find(flags, flag);
    if (found == flags.end()) return otherwise;
    const auto count = found + 1 != flags.end() ? parse_integer(found[1]) : std::nullopt;
    if (!count || *count < 1 || *count > limits::tokens)
      throw Error(std::string(flag) + " among llama.cpp's flags needs a count; plan again");
    return static_cast<int>(*count);
  };
  Placement placement = whole_blocks(cluster, stages, settings);
  placement.settings.threads = count_after("-t", settings.threads);
  placement.settings.prompt_threads =
      count_after("-tb", count_after("-t", settings.prompt_threads));
  placement.settings.lends = std::ranges::count(flags, "--no-op-offload") == 0;
  Words overrides;
  for (std::size_t i = 1; i < flags.size(); ++i) {
    if (flags[i - 1] == "-ot") append(overrides, split(flags[i], ','));
  }
  for (const std::string& override : overrides) {
    if (override.find("exps=") == std::string::npos)
      append(placement.other_overrides, spelled_out(override));
  }
  const int first_blocks = count_after("--n-cpu-moe", 0);
  for (std::size_t i = 0; i < cluster.experts.size(); ++i) {
    const ExpertTensor& tensor = cluster.experts[i];
    const auto found = std::ranges::find_if(
        overrides, [&](const std::string& one) { return is_moved_by(one, tensor); });
    if (tensor.layer <= first_blocks) {
      placement.experts[i] = 0;
    } else if (found != overrides.end()) {
      placement.experts[i] = devices.host_named(found->substr(found->find('=') + 1));
    }
  }
  return placement;
}

Words words_of(std::string line) {
  std::erase(line, '"');
  Words words = split(trim(line), ' ');
  std::erase(words, "");
  return words;
}

}  // namespace shardprof::llama
