// What a fleet's run has found out about its hosts. It is kept in the folder's hosts.yml, which
// docs/formats.md describes, so that a run that resumes gives each host the type that it had.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "orchestrator/fleet/leader.hpp"

namespace shardprof::fleet {

struct HostRecord {
  std::string name;
  /// The type that its hardware and settings make it, or that it was given.
  std::string kind;
  bool is_given = false;
  /// That, unless it has proved to be faster or slower than the others. Empty until it is decided.
  std::string type;
  std::optional<double> common_s;  // what the layers that all of its kind measure take on it
  double memory_bytes = 0;
  // Only of this run:
  std::vector<double> rounds_s;     // the times of which `common_s` is the least
  std::vector<HandOver> hand_over;  // over its fastest link

  static constexpr auto fields() {
    return std::tuple{
        field::required("name", &HostRecord::name),
        field::required("kind", &HostRecord::kind),
        field::required("type", &HostRecord::type),
        field::optional("common_time", &HostRecord::common_s),
        field::required("memory_bytes", &HostRecord::memory_bytes).rounded(0),
    };
  }
};

struct Link {
  std::string from;
  std::string to;
  double bytes_per_s = 0;
  double latency_s = 0;

  static constexpr auto fields() {
    return std::tuple{
        field::always("bytes_per_s", &Link::bytes_per_s).rounded(0),
        field::always("latency_s", &Link::latency_s),
    };
  }
};

struct Inventory {
  std::vector<HostRecord> hosts;  // those of this run come first, by rank
  std::vector<Link> links;
  std::map<std::string, std::string> written;  // the hash of each file that sums the run up
};

/// Throws `BadValue`.
Inventory parse_inventory(const std::string& text);
std::string inventory_text(const Inventory& inventory);

using Descriptions = std::map<int, rpc::Description>;  // by rank

/// The hosts that are present, with what `earlier` knows of those whose kind is unchanged, and then
/// the others that it has.
std::vector<HostRecord> list_hosts(const Hosts& hosts, const Descriptions& descriptions,
                                   const std::vector<HostRecord>& earlier);

}  // namespace shardprof::fleet
