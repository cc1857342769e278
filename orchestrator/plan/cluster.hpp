// A cluster file: types of host, each with its profile. docs/planning.md describes it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/limits.hpp"
#include "common/measurements.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/stored.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {

/// A key whose value has a unit, such as "2GB".
template <auto Parse, auto Format, typename Owner>
constexpr auto amount(const char* key, std::optional<double> Owner::* member) {
  return field::optional(key, member)
      .spelled(
          [](const yaml::Node& node) {
            return std::optional(static_cast<double>(yaml::read_typed(node, Parse)));
          },
          [](const std::optional<double>& value) { return yaml::text(Format(*value)); });
}

struct Resources {
  std::optional<double> memory_bytes;
  std::optional<double> bytes_per_s;
  std::optional<double> latency_s;
  std::optional<double> runtime_bytes;   // that a stage's process takes with no model
  std::optional<double> detected_bytes;  // the memory that a fleet has found
  std::optional<int> devices;            // Each has the memory, and the host has the link.
  std::optional<double> interconnect_bytes_per_s;  // These two are between its devices.
  std::optional<double> interconnect_latency_s;

  /// Whether the user has chosen the memory, so that all of it may be used.
  bool states_memory() const { return memory_bytes && memory_bytes != detected_bytes; }
  void fill_from(const Resources& defaults);
  bool operator==(const Resources&) const = default;
  bool any() const { return memory_bytes || bytes_per_s || latency_s || runtime_bytes; }

  static constexpr std::array more_keys{"results", "like", "hosts", "rpc", "hand_over"};
  static constexpr auto fields() {
    return std::tuple{
        amount<parse_size, format_bytes>("memory", &Resources::memory_bytes),
        amount<parse_size, format_bytes>("detected_memory", &Resources::detected_bytes),
        amount<parse_bandwidth, format_bandwidth>("bandwidth", &Resources::bytes_per_s),
        amount<parse_duration, format_seconds>("latency", &Resources::latency_s),
        amount<parse_size, format_bytes>("runtime_memory", &Resources::runtime_bytes),
        field::optional("devices", &Resources::devices).within(1, limits::devices),
        amount<parse_bandwidth, format_bandwidth>("interconnect",
                                                  &Resources::interconnect_bytes_per_s),
        amount<parse_duration, format_seconds>("interconnect_latency",
                                               &Resources::interconnect_latency_s),
    };
  }
};

struct ClusterType {
  std::string name;
  fs::path results;  // empty if the file names none
  Resources resources;
  std::vector<std::string> hosts;
  std::string like;  // the type whose results it takes, if it names none
  /// For llama.cpp: none, or each host's rpc-server. An empty one is a device of the main host.
  std::vector<std::string> rpc;
  std::vector<HandOver> hand_over;  // over its link, in place of that of its results
};

/// "host:port".
bool is_rpc_address(const std::string& text);
/// Throws unless it is one.
std::string parse_rpc_address(const std::string& text);
/// Stands for the address of a host's server until the user gives it.
constexpr const char* unknown_rpc_address = "unknown";

using Cluster = std::vector<ClusterType>;

/// Hosts that the user does not have yet: so many more of a type, perhaps with other resources.
struct AddedHosts {
  int count = 0;
  std::string like;  // may be empty where there is only one type
  Resources resources;
};

/// "2:board,memory=8GB,bandwidth=10Gbps". Throws `UsageError`.
AddedHosts parse_added_hosts(const std::string& text);
/// As a type of their own. Throws `UsageError` if the cluster has none that they are like.
void add_hosts(Cluster& cluster, const AddedHosts& added);

/// "board-0", "board-1" and so on.
std::vector<std::string> numbered_hosts(const std::string& name, int count);

/// From a list, or from one line with commas between them. Throws `BadValue`.
std::vector<std::string> read_host_names(const yaml::Node& hosts);

/// Throws `BadValue`. Paths are relative to `folder`.
Cluster parse_cluster(const std::string& text, const fs::path& folder);
Cluster read_cluster(const fs::path& path);
/// With three digits of each figure, and paths as they are.
std::string cluster_text(const Cluster& cluster);

}  // namespace shardprof
