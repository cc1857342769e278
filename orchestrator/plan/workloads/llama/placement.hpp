// All that a plan for llama.cpp chooses, and llama.cpp's flags for it.
#pragma once

#include "orchestrator/plan/workloads/llama/hosts.hpp"

namespace shardprof::llama {

struct RunSettings {
  bool flash_attention = true;
  int micro_batch = 0;
  bool lends = true;  // A GPU computes the CPU's part of a prompt, as it does by default.
  // These are the main host's:
  int threads = 1;
  int prompt_threads = 1;

  auto operator<=>(const RunSettings&) const = default;
};

struct Placement {
  Stages stages;  // The first is on the CPU, and each other on a host of its own.
  std::vector<std::size_t> experts;  // This has the host of each of `Cluster::experts`.
  RunSettings settings;
  /// These are values of -ot that move more than experts, as those of llama.cpp's own --fit can.
  std::vector<std::string> other_overrides;

  bool operator==(const Placement&) const = default;
};

/// Returns a placement in which all experts are with the rest of their blocks.
Placement whole_blocks(const Cluster& cluster, const Stages& stages, const RunSettings& settings);

/// Whether the main host's CPU has a block, or some experts.
bool holds_more_than_embedding(const Placement& placement);

/// Returns the host of each layer, apart from its experts.
std::vector<std::size_t> hosts_of_layers(const Stages& stages);

/// What llama.cpp calls the hosts that it is given, in this order after the CPU.
struct Devices {
  Devices(const Cluster& cluster, const std::vector<std::size_t>& hosts);
  Devices(const Cluster& cluster, const Stages& stages);

  /// Returns the flags that name them.
  std::vector<std::string> flags() const;
  /// Returns the host with that device or type of buffer. Any other name is the CPU's.
  std::size_t host_named(const std::string& name) const;

  std::vector<std::string> servers;
  std::vector<std::string> names;
  std::map<std::size_t, std::string> name_of;
  std::map<std::size_t, std::string> buffer_type_of;
};

/// Returns the flags that every one of llama.cpp's programs takes, apart from the placement's.
std::vector<std::string> settings_flags(const Cluster& cluster, const RunSettings& settings,
                                        const Generation& generation);

/// Returns all the flags. No word has a quote or a bar, so they work both pasted and in `$(...)`.
std::vector<std::string> flags_of(const Cluster& cluster, const Placement& placement,
                                  const Generation& generation);

/// Returns the placement that those flags make of the stages, with `settings` for what they omit.
Placement read_flags(const Cluster& cluster, const Devices& devices, const Stages& stages,
                     const RunSettings& settings, const std::vector<std::string>& flags);

/// Returns the words of a line of flags, without their quotes.
std::vector<std::string> words_of(std::string line);

}  // namespace shardprof::llama
